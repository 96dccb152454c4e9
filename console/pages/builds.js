// Starting builds, and remembering them. The API has no list of builds, so the tab keeps its own.

import { call, hasEnded, list } from "../api/client.js";
import { field, input, numberField } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { h, update } from "../ui/dom.js";
import { status } from "../ui/format.js";
import { go } from "../ui/route.js";

/**
 * @typedef {object} Recipe What was typed.
 * @property {string} [name]
 * @property {string} [dockerfile]
 * @property {number} [memory_mib]
 * @property {string[]} [allow]
 *
 * @typedef {Recipe & { id: string, started_at: string }} Build
 */

const REMEMBERED = 20;

/** @returns {Build[]} */
export function recentBuilds() {
  return JSON.parse(sessionStorage.getItem("builds") ?? "[]");
}

/** @param {Operation} operation */
export function buildStatus(operation) {
  if (!hasEnded(operation)) return status("building", "busy");
  return status(operation.error?.code === "cancelled" ? "cancelled" : operation.state);
}

/** @param {Recipe} earlier To start from. */
export async function askToBuild(earlier = {}) {
  /** @type {{ items: Template[] }} */
  const { items } = await list(["templates"]);
  const name = input({ name: "name", required: true, placeholder: "app:v1", value: earlier.name });
  const warning = h("p", { class: "reason", role: "status" });
  const warn = () => {
    const taken = items.find((it) => it.name === name.value.replace(/:latest$/, ""));
    const effect = "If the build succeeds, it takes that name, and new sandboxes start from it.";
    update(warning, taken && `The template ${taken.name} exists. ${effect}`);
  };
  name.addEventListener("input", warn);
  warn();
  const text = { name: "dockerfile", rows: 8, required: true, spellcheck: "false" };
  const fields = [
    field("Name", name),
    warning,
    field(
      "Dockerfile",
      h("textarea", text, earlier.dockerfile ?? "FROM base\n"),
      "FROM takes a template or an image. To COPY files, use warren template build.",
    ),
    field(
      "Allowed hosts",
      input({ name: "allow", value: earlier.allow?.join(" ") }),
      "What its steps may reach; nothing by default.",
    ),
    numberField("Memory, MiB", "memory_mib", { placeholder: 1024, value: earlier.memory_mib }),
  ];
  ask({ title: "Build a template", verb: "Build", fields }, async (values) => {
    const allow = values.words("allow");
    const recipe = {
      name: values.text("name"),
      dockerfile: values.text("dockerfile"),
      memory_mib: values.number("memory_mib"),
    };
    const json = { ...recipe, network: { allow } };
    const { id, created_at } = await call("POST", ["templates"], { json });
    const builds = [{ ...recipe, allow, id, started_at: created_at }, ...recentBuilds()];
    sessionStorage.setItem("builds", JSON.stringify(builds.slice(0, REMEMBERED)));
    go(["templates", id]);
  });
}
