// Making checkpoints, and going on from them.

import { call, list, operate } from "../api/client.js";
import { checkbox, field, input, numberField, select } from "../ui/controls.js";
import { ask, confirmDelete } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { nameOf } from "../ui/format.js";
import { announce } from "../ui/notices.js";
import { go } from "../ui/route.js";

/** @typedef {import("./checkpoint-titles.js").Titled} Titled */

/** @param {string} sandbox @param {() => void} then */
export function askToCheckpoint(sandbox, then) {
  const fields = [
    field("Name", input({ name: "name", placeholder: "optional" })),
    field("Note", input({ name: "note", placeholder: "optional: what it is for" })),
    checkbox("memory", "Save memory and processes too", true),
  ];
  ask({ title: "New checkpoint", verb: "Checkpoint", fields }, (values) => {
    const json = {
      name: values.text("name"),
      note: values.text("note"),
      memory: values.checked("memory"),
    };
    return operate("POST", ["sandboxes", sandbox, "checkpoints"], { json }).then(then);
  });
}

/** @param {string} sandbox @param {Titled} checkpoint @param {() => void} then */
export function askToRollBack(sandbox, checkpoint, then) {
  const effect = checkpoint.has_memory
    ? "Files and processes return to how they were then."
    : "Files return to how they were then, and the sandbox boots again.";
  const fields = [
    h("p", {}, effect),
    checkbox("keep", "Keep the present state, so that this can be undone", true),
  ];
  ask(
    { title: `Roll back to “${checkpoint.title}”?`, verb: "Roll back", fields },
    async (values) => {
      const json = { checkpoint: checkpoint.id, keep_current: values.checked("keep") };
      await operate("POST", ["sandboxes", sandbox, "rollback"], { json }).finally(then);
      announce(`Rolled back to “${checkpoint.title}”`);
    },
  );
}

/**
 * @param {string} sandbox
 * @param {{ title: string, from: { checkpoint?: string, before?: number } }} state
 */
export function askToFork(sandbox, state = { title: "the present state", from: {} }) {
  const fields = [
    field("Name", input({ name: "name", placeholder: "optional" }), "Several copies are numbered."),
    numberField("Copies", "count", { value: 1 }),
  ];
  ask({ title: `Fork ${state.title}`, verb: "Fork", fields }, async (values) => {
    const json = {
      ...state.from,
      name: values.text("name"),
      count: values.number("count"),
    };
    const forked = await operate("POST", ["sandboxes", sandbox, "fork"], { json });
    const [first, second] = /** @type {{ sandboxes: Sandbox[] }} */ (forked).sandboxes;
    go(first && !second ? ["sandboxes", first.id] : ["sandboxes"]);
  });
}

/** @param {string} sandbox @param {() => void} then */
export async function askToPromote(sandbox, then) {
  /** @type {{ items: Sandbox[] }} */
  const { items } = await list(["sandboxes"]);
  const template = items.find(({ id }) => id === sandbox)?.template;
  // The API does not say which are forks, and takes any sandbox of the same template.
  const others = items.filter((it) => it.id !== sandbox && it.template === template);
  if (others.length === 0) return announce("There is no fork to promote. Fork this sandbox first.");
  const choice = select("from", [
    ["", "Choose one"],
    ...others.map((it) => /** @type {[string, string]} */ ([it.id, nameOf(it)])),
  ]);
  choice.required = true;
  const fields = [
    h("p", {}, "This sandbox takes over the fork's files and processes. The fork runs on."),
    h("p", {}, "It keeps its id, name, policy and ports, and a checkpoint of its present state."),
    field("Fork", choice),
  ];
  ask({ title: "Promote a fork", verb: "Promote", fields }, async (values) => {
    const json = { from: values.text("from") };
    await operate("POST", ["sandboxes", sandbox, "promote"], { json }).finally(then);
    announce(`Promoted ${choice.selectedOptions[0]?.text}`);
  });
}

/** @param {Titled} checkpoint @param {() => void} then */
export function askToDelete(checkpoint, then) {
  const remove = () => call("DELETE", ["checkpoints", checkpoint.id]).then(then);
  const effect = "Sandboxes and checkpoints that came from it are not harmed.";
  confirmDelete(`“${checkpoint.title}”`, remove, effect);
}
