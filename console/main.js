// Signs in, and shows the page that the address names.

import { borrow, farewell, resume, signInWithLink, signOut } from "./api/session.js";
import { approvalCount, approvalsPage } from "./pages/approvals.js";
import { buildPage } from "./pages/build.js";
import { eventsPage } from "./pages/events.js";
import { keysPage } from "./pages/keys.js";
import { nodesPage } from "./pages/nodes.js";
import { projectsPage } from "./pages/projects.js";
import { referencePage } from "./pages/reference.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { secretsPage } from "./pages/secrets.js";
import { signInPage } from "./pages/sign-in.js";
import { storagePage } from "./pages/storage.js";
import { templatesPage } from "./pages/templates.js";
import { usagePage } from "./pages/usage.js";
import { sandboxPage } from "./sandbox/page.js";
import { button } from "./ui/controls.js";
import { fill, h } from "./ui/dom.js";
import { cause, report } from "./ui/notices.js";
import { pageHead } from "./ui/page.js";
import { here, href, markCurrent } from "./ui/route.js";

/** @typedef {(signal: AbortSignal, id: string) => Node[]} Page `signal` aborts when it is left. */

/** @type {Map<string, { title: string, all: Page, one?: Page, count?: () => Node }>} */
const SECTIONS = new Map([
  ["sandboxes", { title: "Sandboxes", all: sandboxesPage, one: sandboxPage }],
  ["approvals", { title: "Approvals", all: approvalsPage, count: approvalCount }],
  ["templates", { title: "Templates", all: templatesPage, one: buildPage }],
  ["secrets", { title: "Secrets", all: secretsPage }],
  ["events", { title: "Events", all: eventsPage }],
  ["usage", { title: "Usage", all: usagePage }],
  ["storage", { title: "Storage", all: storagePage }],
  ["keys", { title: "Keys", all: keysPage }],
  ["projects", { title: "Projects", all: projectsPage }],
  ["nodes", { title: "Nodes", all: nodesPage }],
  ["reference", { title: "API reference", all: referencePage }],
]);
const LINK = "#sign-in=";

const app = /** @type {HTMLElement} */ (document.getElementById("app"));

/** @param {import("./api/session.js").Session} session */
function showConsole({ project, role }) {
  const links = [...SECTIONS].map(([name, { title, count }]) =>
    h("a", { href: href([name]) }, title, count?.()),
  );
  const menu = h("nav", { "aria-label": "Sections" }, ...links);
  const main = h("main", { tabindex: -1 });
  const bar = h(
    "header",
    { class: "bar" },
    h("span", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "Warren"),
    menu,
    h("span", { class: "project" }, "Project ", h("strong", {}, project), role && ` as ${role}`),
    button("Sign out", signOut, { class: "quiet" }),
  );
  fill(app, bar, main);

  let shown = { place: "", leaving: new AbortController() };
  const route = () => {
    const [name = "sandboxes", id = ""] = here().path;
    // What follows the id is the page's own business.
    if (shown.place === `${name}/${id}`) return;
    shown.leaving.abort();
    shown = { place: `${name}/${id}`, leaving: new AbortController() };
    const page = SECTIONS.get(name)?.[id ? "one" : "all"];
    markCurrent(menu, href([name]));
    fill(main, ...(page?.(shown.leaving.signal, id) ?? [pageHead("There is no such page")]));
    main.focus();
  };
  addEventListener("hashchange", route);
  route();
}

/** @param {string | null} trouble Null lets the tab borrow another's session. */
function start(trouble) {
  const session = resume();
  if (session) return showConsole(session);
  const signedIn = () => start(null);
  fill(app, signInPage(trouble, signedIn));
  app.querySelector("input")?.focus();
  if (trouble === null) borrow(signedIn);
}

addEventListener("hashchange", () => location.hash.startsWith(LINK) && location.reload());
addEventListener("unhandledrejection", ({ reason }) => report("The console", reason));

if (location.hash.startsWith(LINK)) {
  const ticket = location.hash.slice(LINK.length);
  history.replaceState(null, "", href(["sandboxes"]));
  await signInWithLink(ticket).then(
    () => start(null),
    (error) => {
      if (resume()) report("Signing in with the link", error);
      start(`The link did not sign you in, and a link works only once: ${cause(error)}`);
    },
  );
} else {
  start(farewell());
}
