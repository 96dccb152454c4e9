// One build of a template: starting it, and its log.

import { call, finish, get, LIST_ITEMS, Refused, WAIT } from "../api/client.js";
import { button, field, input } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { bytes, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { output } from "../ui/output.js";
import { pageHead } from "../ui/page.js";
import { go } from "../ui/route.js";

/** @typedef {{ id: string, name: string, started_at: string }} Build */

const REMEMBERED = 20;

/** The API has no list of builds, so the tab keeps its own. @returns {Build[]} */
export function recentBuilds() {
  return JSON.parse(sessionStorage.getItem("builds") ?? "[]");
}

export function askToBuild() {
  const recipe = { name: "dockerfile", rows: 8, required: true, spellcheck: "false" };
  const fields = [
    field("Name", input({ name: "name", required: true, placeholder: "app:v1" })),
    field(
      "Dockerfile",
      h("textarea", recipe, "FROM base\n"),
      "FROM takes a template or an image. To COPY files, use warren template build.",
    ),
    field(
      "Allowed hosts",
      input({ name: "allow" }),
      "What its steps may reach; nothing by default.",
    ),
    field("Memory, MiB", input({ name: "memory", type: "number", placeholder: 1024 })),
  ];
  ask({ title: "Build a template", verb: "Build", fields }, async (values) => {
    const json = {
      name: values.text("name"),
      dockerfile: values.text("dockerfile"),
      memory_mib: values.number("memory"),
      network: { allow: values.words("allow") },
    };
    const { id, created_at } = await call("POST", ["templates"], { json });
    const builds = [{ id, name: json.name, started_at: created_at }, ...recentBuilds()];
    sessionStorage.setItem("builds", JSON.stringify(builds.slice(0, REMEMBERED)));
    go(["templates", id]);
  });
}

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

  async function follow() {
    /** @type {string | null} */
    let cursor = "";
    while (cursor !== null) {
      const options = { query: { cursor, limit: LIST_ITEMS }, headers: WAIT, signal };
      /** @type {Stretch<BuildEvent>} */
      const stretch = await get(["templates", "builds", id, "log"], options);
      if (stretch.missed) log.write(`${stretch.missed} lines are no longer kept\n`, "remark");
      for (const [text, style] of stretch.items.map(describe)) log.write(`${text}\n`, style);
      cursor = stretch.next_cursor;
    }
  }

  async function watch() {
    const operation = await get(["operations", id], { signal });
    fill(state, status("building", "busy"));
    cancel.hidden = false;
    // The log may be gone while the outcome is still known.
    await follow().catch(trouble.show);
    try {
      await finish(operation, signal);
      fill(state, status("succeeded"));
    } catch (error) {
      fill(
        state,
        error instanceof Refused && status(error.code === "cancelled" ? "cancelled" : "failed"),
      );
      throw error;
    } finally {
      cancel.hidden = true;
    }
  }

  watch().catch(trouble.show);
  const name = recentBuilds().find((build) => build.id === id)?.name;
  return [
    pageHead(name ? `Build of ${name}` : `Build ${id}`, state, cancel),
    trouble.element,
    log.element,
  ];
}
