// A sandbox's directories, as they are or as they were at a checkpoint.

import { call, get, isFinal, list } from "../api/client.js";
import { poll } from "../api/poll.js";
import { button, form, input, rowButton } from "../ui/controls.js";
import { confirmDelete } from "../ui/dialog.js";
import { fill, h, update } from "../ui/dom.js";
import { ago, bytes, oneLine } from "../ui/format.js";
import { cause, report, troubleSpot } from "../ui/notices.js";
import { go, href } from "../ui/route.js";
import { table } from "../ui/table.js";
import { isAwake } from "./awake.js";
import { fetchTitle } from "./checkpoint-titles.js";
import { download, preview } from "./file.js";
import { offerUploads } from "./upload.js";

const WATCHED_STEPS = 20;
const ASLEEP = "The sandbox is not running. Resume it, or choose Files on a checkpoint.";

/** @param {string} directory @param {string} name */
function join(directory, name) {
  return `${directory.replace(/\/$/, "")}/${name}`;
}

/**
 * Text that changes when a step begins or ends, or the sandbox goes back. Polling the files
 * themselves would keep it from ever being idle.
 * @param {string} id @param {AbortSignal} signal
 */
async function historyMark(id, signal) {
  const query = { newest_first: "true", limit: WATCHED_STEPS };
  /** @type {[Sandbox, { items: Step[] }]} */
  const [{ generation }, { items }] = await Promise.all([
    get(["sandboxes", id], { signal }),
    get(["sandboxes", id, "steps"], { query, signal }),
  ]);
  return JSON.stringify([generation, items.map((it) => [it.n, it.ended_at])]);
}

/** @param {number} mode */
function permissions(mode) {
  return [..."rwxrwxrwx"].map((letter, index) => (mode & (0o400 >> index) ? letter : "-")).join("");
}

/** @param {import("./page.js").View} view */
export function filesTab({ id, pathOf, query, signal }) {
  const tab = pathOf("files");
  const files = ["sandboxes", id, "files"];
  const checkpoint = query.get("checkpoint") ?? undefined;
  let directory = query.get("path") ?? ".";
  const trouble = troubleSpot();
  const refusal = troubleSpot();
  const notice = h("p", { class: "reason" });
  const viewer = h(
    "div",
    { class: "viewer" },
    h("p", { class: "foot" }, "Choose a file to see it."),
  );
  const place = input({
    name: "path",
    class: "mono grow",
    required: true,
    "aria-label": "Directory",
  });
  const within = (/** @type {string} */ name) => join(directory, name);
  /** The path in the viewer. @type {string | undefined} */
  let viewed;
  /** What the listing is up to date with, and how often the user has asked for a new one. */
  let [loaded, reloads] = ["", 0];

  function reload() {
    reloads++;
    refresh();
  }

  /** @param {string} path */
  async function view(path) {
    viewed = path;
    const parts = await preview(id, { path, checkpoint }, signal).catch((error) =>
      isFinal(error) ? [h("p", { class: "foot" }, cause(error))] : Promise.reject(error),
    );
    if (viewed === path) update(viewer, ...parts);
  }

  /** @param {FileInfo} entry */
  function opener({ name, type, link_target }) {
    // The path comes from the name that is shown, so a guest cannot point a row elsewhere.
    const path = within(name);
    if (type === "directory") {
      return h("a", { class: "mono", href: href(tab, { path, checkpoint }) }, `${oneLine(name)}/`);
    }
    const open = async () => {
      // Only trying shows where a link leads. If it is no directory, the read says what is wrong.
      const isDirectory =
        type === "symlink" &&
        (await list([...files, "list"], { query: { path, checkpoint }, signal }).catch(
          () => false,
        ));
      if (isDirectory) go(tab, { path, checkpoint });
      else await view(path);
    };
    return [
      button(oneLine(name), open, { class: "link mono", disabled: type === "other" }),
      link_target && h("span", { class: "faint mono" }, ` → ${oneLine(link_target)}`),
    ];
  }

  /** @param {FileInfo} entry */
  function actions({ name, type }) {
    const path = within(name);
    const recursive = String(type === "directory");
    const askToDelete = () =>
      confirmDelete(
        `this ${type}`,
        () => call("DELETE", files, { query: { path, recursive } }).then(reload),
        h("span", { class: "mono" }, oneLine(path)),
        type === "directory" && "All that is in it goes too.",
      );
    return [
      type === "file" &&
        rowButton("Download", oneLine(name), () => download(id, { path, checkpoint }, name)),
      !checkpoint && rowButton("Delete", oneLine(name), askToDelete),
    ];
  }

  const entries = table(
    {
      label: "Files",
      empty: "The directory is empty.",
      key: (/** @type {FileInfo} */ it) => it.name,
    },
    [
      ["Name", opener, "rest"],
      ["Size", (it) => it.type === "file" && bytes(it.size), "number"],
      ["Mode", (it) => permissions(it.mode), "faint mono"],
      ["Modified", (it) => ago(it.modified_at), "faint"],
      ["Actions", actions, "actions"],
    ],
  );

  async function load() {
    const page = await list([...files, "list"], { query: { path: directory, checkpoint }, signal });
    // Only the guest knows where a relative path starts.
    if (!directory.startsWith("/")) {
      const stat = () =>
        get([...files, "stat"], { query: { path: directory, checkpoint }, signal });
      directory = (page.items[0]?.path.replace(/[^/]*$/, "") ?? (await stat()).path).replace(
        /(.)\/\.?\/?$/,
        "$1",
      );
    }
    if (!place.value) place.value = directory;
    entries.show(page);
    refusal.show();
  }

  /** @param {string} checkpoint */
  async function nameCheckpoint(checkpoint) {
    const title = await fetchTitle(id, checkpoint, signal);
    const now = h(
      "a",
      { href: href(tab, { path: query.get("path") ?? undefined }) },
      "Show them as they are now",
    );
    fill(notice, `These are the files at the checkpoint “${title}”. `, now);
  }

  /** @type {() => void} */
  const refresh = poll(signal, trouble, async () => {
    const mark = `${reloads} ${checkpoint ?? (await historyMark(id, signal))}`;
    if (mark === loaded) return;
    if (checkpoint) await nameCheckpoint(checkpoint);
    else if (await isAwake(id, signal)) fill(notice);
    else return update(notice, ASLEEP);
    await load().catch((error) => {
      if (!isFinal(error)) throw error;
      entries.show({ items: [] });
      refusal.show(error);
    });
    if (viewed) await view(viewed);
    loaded = mark;
  });

  const picker = h("input", {
    type: "file",
    multiple: true,
    hidden: true,
    onchange: () => offerUpload().catch((error) => report("Upload", error)),
  });

  /** @returns {Promise<unknown>} */
  function offerUpload() {
    // The directory that the field shows, even if it has not been listed yet.
    const target = place.value || directory;
    const uploads = [...(picker.files ?? [])].map((file) => ({
      file,
      path: join(target, file.name),
    }));
    picker.value = "";
    return offerUploads(id, uploads, () =>
      signal.aborted || target === directory ? reload() : go(tab, { path: target }),
    );
  }

  const bar = form(
    { class: "inline" },
    () => (place.value === directory ? reload() : go(tab, { path: place.value, checkpoint })),
    button("Up", () =>
      go(tab, { path: directory.replace(/[^/]+\/?$/, "").replace(/(.)\/$/, "$1"), checkpoint }),
    ),
    place,
    h("button", {}, "List"),
    !checkpoint && button("Upload", () => picker.click()),
    picker,
  );

  if (directory.startsWith("/")) place.value = directory;
  return h(
    "div",
    { class: "stack grow" },
    bar,
    trouble.element,
    refusal.element,
    notice,
    h("div", { class: "split" }, entries.element, viewer),
  );
}
