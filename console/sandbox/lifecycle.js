// Creating, pausing, resuming and deleting sandboxes.

import { list, operate } from "../api/client.js";
import { button, checkbox, field, input, numberField, select } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { nameOf } from "../ui/format.js";
import { go, here } from "../ui/route.js";

export async function askToCreate(template = "base") {
  /** @type {{ items: Template[] }} */
  const { items } = await list(["templates"]);
  const optional = { placeholder: "default" };
  const fields = [
    field("Name", input({ name: "name", placeholder: "optional" })),
    field(
      "Template",
      select(
        "template",
        items.map(({ name }) => [name, name]),
        template,
      ),
    ),
    h(
      "div",
      { class: "row" },
      numberField("vCPUs", "vcpus", optional),
      numberField("Memory, MiB", "memory_mib", optional),
      numberField("Disk, MiB", "disk_mib", optional),
    ),
    field(
      "Allowed hosts",
      input({ name: "allow", placeholder: "api.example.com *.example.org" }),
      "The gateway refuses all others.",
    ),
    checkbox("undo", "Checkpoint each step, so that it can be undone", true),
  ];
  ask({ title: "New sandbox", verb: "Create", fields }, async (values) => {
    const json = {
      name: values.text("name"),
      template: values.text("template"),
      vcpus: values.number("vcpus"),
      memory_mib: values.number("memory_mib"),
      disk_mib: values.number("disk_mib"),
      network: { allow: values.words("allow") },
      undo: values.checked("undo"),
    };
    const { id } = /** @type {Sandbox} */ (await operate("POST", ["sandboxes"], { json }));
    go(["sandboxes", id]);
  });
}

/** @param {Sandbox} sandbox @param {() => void} then */
function askToDelete(sandbox, then) {
  const fields = [
    h("p", {}, "Its files, processes and automatic checkpoints are lost."),
    checkbox("purge", "Delete its explicit checkpoints too", false),
    h("p", { class: "faint" }, "Those that stay are listed by warren checkpoints."),
  ];
  ask(
    { title: `Delete ${nameOf(sandbox)}?`, verb: "Delete", danger: true, fields },
    async (values) => {
      const query = { purge: String(values.checked("purge")) };
      await operate("DELETE", ["sandboxes", sandbox.id], { query });
      if (here().path[1]) go(["sandboxes"]);
      then();
    },
  );
}

/** @param {Sandbox} sandbox @param {string} style @param {() => void} then After a change. */
export function lifecycleButtons(sandbox, style, then) {
  /** @param {string} label @param {() => unknown} action */
  const make = (label, action) =>
    button(label, action, { class: style, "aria-label": `${label} ${nameOf(sandbox)}` });
  /** @param {string} verb */
  const change = (verb) => () => operate("POST", ["sandboxes", sandbox.id, verb]).finally(then);
  return [
    ["paused", "failed"].includes(sandbox.state)
      ? make("Resume", change("resume"))
      : make("Pause", change("pause")),
    make("Delete", () => askToDelete(sandbox, then)),
  ];
}
