// One build of a template, and its log.

import { call, ended, get, hasEnded, LIST_ITEMS, persist, Refused, WAIT } from "../api/client.js";
import { button } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { bytes } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { output } from "../ui/output.js";
import { pageHead } from "../ui/page.js";
import { askToBuild, buildStatus, recentBuilds } from "./builds.js";

/** @param {BuildEvent} event @returns {[text: string, style?: string]} */
function describe(event) {
  switch (event.kind) {
    case "step":
      return [`[${event.number}/${event.total}] ${event.summary}`, "step"];
    case "cached":
      return ["cached", "remark"];
    case "download":
      return [`downloaded ${bytes(event.bytes)} of ${bytes(event.total)}`, "remark"];
    case "note":
      return [event.message, "remark"];
    default:
      return [event.line];
  }
}

/** @param {AbortSignal} signal @param {string} id Of the build's operation. */
export function buildPage(signal, id) {
  const trouble = troubleSpot();
  const log = output("Build log");
  const state = h("span", { role: "status" });
  const cancel = button("Cancel build", () => call("POST", ["templates", "builds", id, "cancel"]));
  cancel.hidden = true;
  const build = recentBuilds().find((it) => it.id === id);
  const again = button("Edit and try again", () => askToBuild(build), { hidden: true });

  /** @param {string[]} path @param {import("../api/client.js").Options} [options] */
  const read = (path, options) => persist(() => get(path, { ...options, signal }), signal, trouble);

  async function follow() {
    /** @type {string | null} */
    let cursor = "";
    while (cursor !== null) {
      const options = { query: { cursor, limit: LIST_ITEMS }, headers: WAIT };
      /** @type {Stretch<BuildEvent>} */
      const stretch = await read(["templates", "builds", id, "log"], options);
      if (stretch.missed) log.write(`${stretch.missed} lines are no longer kept\n`, "remark");
      for (const [text, style] of stretch.items.map(describe)) log.write(`${text}\n`, style);
      cursor = stretch.next_cursor;
    }
  }

  /** @param {Operation} operation */
  function show(operation) {
    fill(state, buildStatus(operation));
    cancel.hidden = hasEnded(operation);
    again.hidden = !build || operation.state !== "failed";
    if (operation.error) trouble.show(new Refused(operation.error));
  }

  async function watch() {
    const operation = await read(["operations", id]);
    show(operation);
    // The log may be gone while the outcome is still known.
    await follow().catch(trouble.show);
    show(await ended(operation, signal));
  }

  watch().catch(trouble.show);
  return [
    pageHead(build ? `Build of ${build.name}` : `Build ${id}`, state, cancel, again),
    trouble.element,
    log.element,
  ];
}
