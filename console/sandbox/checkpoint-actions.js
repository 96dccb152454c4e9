// Making checkpoints, and going on from them.

import { call, operate } from "../api/client.js";
import { checkbox, field, input } from "../ui/controls.js";
import { ask, confirmDelete } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { nameOf } from "../ui/format.js";
import { announce } from "../ui/notices.js";
import { go } from "../ui/route.js";

/** @param {string} sandbox @param {() => void} then */
export function askToCheckpoint(sandbox, then) {
  const fields = [
    field("Name", input({ name: "name", placeholder: "optional" })),
    checkbox("memory", "Save memory and processes too", true),
  ];
  ask({ title: "New checkpoint", verb: "Checkpoint", fields }, (values) => {
    const json = { name: values.text("name"), memory: values.checked("memory") };
    return operate("POST", ["sandboxes", sandbox, "checkpoints"], { json }).then(then);
  });
}

/** @param {string} sandbox @param {Checkpoint} checkpoint @param {() => void} then */
export function askToRollBack(sandbox, checkpoint, then) {
  const effect = checkpoint.has_memory
    ? "Files and processes return to how they were then."
    : "Files return to how they were then, and the sandbox boots again.";
  const fields = [
    h("p", {}, effect),
    checkbox("keep", "Keep the present state, so that this can be undone", true),
  ];
  ask(
    { title: `Roll back to ${nameOf(checkpoint)}?`, verb: "Roll back", fields },
    async (values) => {
      const json = { checkpoint: checkpoint.id, keep_current: values.checked("keep") };
      await operate("POST", ["sandboxes", sandbox, "rollback"], { json }).finally(then);
      announce(`Rolled back to ${nameOf(checkpoint)}`);
    },
  );
}

/** @param {string} sandbox @param {Checkpoint | undefined} checkpoint Or its present state. */
export function askToFork(sandbox, checkpoint) {
  const fields = [
    field("Name", input({ name: "name", placeholder: "optional" }), "Several copies are numbered."),
    field("Copies", input({ name: "count", type: "number", min: 1, value: 1 })),
  ];
  const title = `Fork ${checkpoint ? nameOf(checkpoint) : "the present state"}`;
  ask({ title, verb: "Fork", fields }, async (values) => {
    const json = {
      checkpoint: checkpoint?.id,
      name: values.text("name"),
      count: values.number("count"),
    };
    const forked = await operate("POST", ["sandboxes", sandbox, "fork"], { json });
    const [first, second] = /** @type {{ sandboxes: Sandbox[] }} */ (forked).sandboxes;
    go(first && !second ? ["sandboxes", first.id] : ["sandboxes"]);
  });
}

/** @param {Checkpoint} checkpoint @param {() => void} then */
export function askToDelete(checkpoint, then) {
  const remove = () => call("DELETE", ["checkpoints", checkpoint.id]).then(then);
  const effect = "Sandboxes and checkpoints that came from it are not harmed.";
  confirmDelete(nameOf(checkpoint), remove, effect);
}
