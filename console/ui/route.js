// Where in the console the tab is: `#/PATH?QUERY`. A fragment never reaches the server's log.

/** @param {string[]} path @param {Record<string, string | undefined>} query */
export function href(path, query = {}) {
  const search = new URLSearchParams();
  for (const [name, value] of Object.entries(query)) if (value) search.set(name, value);
  return `#/${path.join("/")}${search.size ? `?${search}` : ""}`;
}

/** @param {string[]} path @param {Record<string, string | undefined>} [query] */
export function go(path, query) {
  location.hash = href(path, query);
}

export function here() {
  const [, path = "", search] = location.hash.match(/^#\/([^?]*)\??(.*)/) ?? [];
  return { path: path.split("/").filter(Boolean), query: new URLSearchParams(search) };
}

/** Marks the one link of a menu that leads to where the tab is. @param {Element} menu @param {string} to */
export function markCurrent(menu, to) {
  for (const link of menu.querySelectorAll("a"))
    link.ariaCurrent = link.hash === to ? "page" : null;
}
