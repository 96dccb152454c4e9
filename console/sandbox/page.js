// One sandbox: what it is and uses, above the tab that the address names.

import { get, isRefusal } from "../api/client.js";
import { follow } from "../api/follow.js";
import { poll, UNSEEN } from "../api/poll.js";
import { fill, h, update } from "../ui/dom.js";
import { mib, nameOf, plain, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { here, href, markCurrent } from "../ui/route.js";
import { explainReason } from "./checkpoint-titles.js";
import { checkpointsTab } from "./checkpoints.js";
import { commandsTab } from "./commands.js";
import { desktopTab } from "./desktop.js";
import { detailsTab } from "./details.js";
import { filesTab } from "./files.js";
import { lifecycleButtons } from "./lifecycle.js";
import { networkTab } from "./network.js";
import { terminalTab } from "./terminal.js";
import { timelineTab } from "./timeline.js";
import { Usage } from "./usage.js";

/**
 * @typedef {object} View What a tab is given.
 * @property {string} id
 * @property {(tab: string) => string[]} pathOf A tab's place in the console.
 * @property {URLSearchParams} query
 * @property {AbortSignal} signal Aborts when the tab is left.
 * @property {(listener: (sandbox: Sandbox) => void) => void} watch Calls it now, and at each change.
 * @property {() => void} refresh Reads the sandbox again.
 * @property {() => void} focusMenu
 */

/** @type {Map<string, [title: string, tab: (view: View) => HTMLElement]>} */
const TABS = new Map([
  ["timeline", ["Timeline", timelineTab]],
  ["checkpoints", ["Checkpoints", checkpointsTab]],
  ["terminal", ["Terminal", terminalTab]],
  ["screen", ["Screen", desktopTab]],
  ["commands", ["Commands", commandsTab]],
  ["files", ["Files", filesTab]],
  ["network", ["Network", networkTab]],
  ["details", ["Details", detailsTab]],
]);

/** @param {Sandbox} sandbox @param {Usage} usage */
function tiles(sandbox, usage) {
  /** @param {string} title @param {string} whole @param {(Node | string)[]} figure */
  const tile = (title, whole, figure) =>
    h(
      "section",
      { class: "tile", "aria-label": title },
      h("h2", {}, title, h("small", {}, whole)),
      ...figure,
    );
  return [
    tile("CPU", `${sandbox.vcpus} vCPU`, usage.cpu(sandbox)),
    tile("Memory", mib(sandbox.memory_mib), usage.memory(sandbox)),
    tile("Disk", mib(sandbox.disk_mib), usage.disk(sandbox)),
  ];
}

/**
 * @param {Pick<View, "id" | "pathOf" | "refresh">} common @param {AbortSignal} signal
 * @param {(listener: (sandbox: Sandbox) => void, signal: AbortSignal) => void} watch
 */
function tabs(common, signal, watch) {
  const link = (/** @type {string} */ name) => href(common.pathOf(name));
  const links = [...TABS].map(([name, [title]]) => h("a", { href: link(name) }, title));
  const menu = h("nav", { class: "tabs", "aria-label": "Sandbox" }, ...links);
  const panel = h("div", { class: "panel", tabindex: -1 });
  let leaving = new AbortController();
  /** It lasts as long as the page, so that its shell survives a look at another tab. @type {HTMLElement} */
  let terminal;

  const focusMenu = () => links.find((it) => it.ariaCurrent)?.focus();
  /** @param {(view: View) => HTMLElement} tab @param {AbortSignal} signal */
  const open = (tab, signal) =>
    tab({
      ...common,
      focusMenu,
      query: here().query,
      signal,
      watch: (listener) => watch(listener, signal),
    });

  function route() {
    const name = here().path[2] ?? "timeline";
    const tab = TABS.get(name)?.[1];
    const hadFocus = panel.matches(":focus-within");
    leaving.abort();
    leaving = new AbortController();
    markCurrent(menu, link(name));
    if (tab === terminalTab) {
      terminal ??= open(tab, signal);
      fill(panel, terminal);
      terminal.querySelector("textarea")?.focus();
    } else {
      fill(
        panel,
        tab ? open(tab, AbortSignal.any([signal, leaving.signal])) : "There is no such tab.",
      );
      if (hadFocus) panel.focus();
    }
  }

  addEventListener("hashchange", route, { signal });
  route();
  return [menu, panel];
}

/** @param {AbortSignal} signal @param {string} reference An id or a name. */
export function sandboxPage(signal, reference) {
  const usage = new Usage(signal);
  const trouble = troubleSpot();
  const title = h("div", { class: "title" });
  const tools = h("div", { class: "tools" });
  const reason = h("p", { class: "reason" });
  const figures = h("div", { class: "tiles" });
  const body = h("div", { class: "stack grow" });
  const pathOf = (/** @type {string} */ tab) => ["sandboxes", reference, tab];
  const changes = new EventTarget();
  /** @type {Sandbox} */
  let sandbox;
  let isDeleted = false;

  /** @param {(sandbox: Sandbox) => void} listener @param {AbortSignal} signal */
  function watch(listener, signal) {
    changes.addEventListener("change", () => listener(sandbox), { signal });
    listener(sandbox);
  }

  /** @param {unknown} error */
  function showIfDeleted(error) {
    if (sandbox && isRefusal(error, "sandbox_not_found")) {
      isDeleted = true;
      update(title, h("h1", {}, nameOf(sandbox)), h("span", { role: "status" }, status("deleted")));
      for (const part of [tools, reason, figures]) fill(part);
    }
    throw error;
  }

  const drawFigures = () => isDeleted || update(figures, ...tiles(sandbox, usage));
  const remeasure = poll(signal, UNSEEN, async () => {
    if (sandbox?.state === "running" && !isDeleted) usage.measure([sandbox]).then(drawFigures);
  });

  /** @type {() => void} */
  const refresh = follow(
    signal,
    trouble,
    () => ({ sandbox: sandbox.id }),
    async () => {
      const earlier = sandbox;
      // A name may pass to another sandbox.
      sandbox = await get(["sandboxes", sandbox?.id ?? reference], { signal }).catch(showIfDeleted);
      const { id, name, template, node, generation, state } = sandbox;
      const facts = [name && id, template, `on ${node}`, `generation ${generation}`];
      document.title = `${nameOf(sandbox)} · Warren`;
      update(
        title,
        h("h1", {}, nameOf(sandbox)),
        h("span", { role: "status" }, status(state)),
        h("span", { class: "faint" }, facts.filter(Boolean).join("  ·  ")),
      );
      update(tools, ...lifecycleButtons(sandbox, "", refresh));
      drawFigures();
      if (state !== earlier?.state) remeasure();
      changes.dispatchEvent(new Event("change"));
      if (!body.firstChild) fill(body, ...tabs({ id, pathOf, refresh }, signal, watch));
      if (sandbox.reason !== earlier?.reason)
        update(reason, plain(await explainReason(sandbox, signal)));
    },
  );

  return [h("header", { class: "head" }, title, tools), trouble.element, reason, figures, body];
}
