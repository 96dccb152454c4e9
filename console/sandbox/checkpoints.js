// A sandbox's tree of checkpoints, between its template and its present state.

import { list } from "../api/client.js";
import { poll } from "../api/poll.js";
import { rowButton } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { ago, bytes, nameOf, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { href } from "../ui/route.js";
import { table } from "../ui/table.js";
import { askToCheckpoint, askToDelete, askToFork, askToRollBack } from "./checkpoint-actions.js";
import { showDiff } from "./diff.js";
import { drawSlice, layOut } from "./graph.js";

/**
 * @typedef {object} Entry A node of the tree.
 * @property {string} id
 * @property {string | undefined} parent
 * @property {string} label
 * @property {"now" | "explicit" | "automatic" | "template"} kind
 * @property {Checkpoint} [checkpoint]
 */

/** @type {Record<string, string>} */
const CAUSES = {
  interval: "On schedule",
  pause: "At a pause",
  fork: "At a fork",
  rollback: "Before a rollback",
  crash: "Disk after a crash",
};

/** @param {Sandbox} sandbox @param {Checkpoint[]} checkpoints Newest first. @returns {Entry[]} */
function entries(sandbox, checkpoints) {
  const listed = new Set(checkpoints.map(({ id }) => id));
  // One that is beyond the list, or the key's reach, gets no edge.
  const parent = (/** @type {string | null} */ id) =>
    id === null ? "template" : listed.has(id) ? id : undefined;
  return [
    { id: "now", parent: parent(sandbox.checkpoint_id), label: "Now", kind: "now" },
    ...checkpoints.map(
      /** @returns {Entry} */
      (checkpoint) => ({
        id: checkpoint.id,
        parent: parent(checkpoint.parent_id),
        label: checkpoint.name ?? CAUSES[checkpoint.cause] ?? "Unnamed",
        kind: checkpoint.automatic ? "automatic" : "explicit",
        checkpoint,
      }),
    ),
    { id: "template", parent: undefined, label: `Template ${sandbox.template}`, kind: "template" },
  ];
}

/** @param {Checkpoint} checkpoint @param {string} sandbox */
function traits({ has_memory, sandbox_id, replicated }, sandbox) {
  return [
    h("span", { class: "badge" }, has_memory ? "memory + disk" : "disk only"),
    sandbox_id !== sandbox && h("span", { class: "badge" }, "inherited"),
    replicated !== undefined &&
      (replicated ? status("replicated", "good") : status("not replicated", "busy")),
  ];
}

/** @param {import("./page.js").View} view */
export function checkpointsTab({ id, pathOf, signal, watch, refresh: refreshSandbox }) {
  const trouble = troubleSpot();
  /** @type {Sandbox} */
  let sandbox;
  /** @type {{ items: Checkpoint[], more: boolean }} */
  let page = { items: [], more: false };

  /** @param {Entry} entry */
  function actions({ kind, checkpoint }) {
    if (kind === "now") {
      return [
        rowButton("Checkpoint", "now", () => askToCheckpoint(id, refreshSandbox), "leading"),
        rowButton("Fork", "now", () => askToFork(id, undefined)),
      ];
    }
    if (!checkpoint) return [];
    const name = nameOf(checkpoint);
    const files = href(pathOf("files"), { checkpoint: checkpoint.id });
    return [
      rowButton("Roll back", `to ${name}`, () => askToRollBack(id, checkpoint, refreshSandbox)),
      rowButton("Fork", name, () => askToFork(id, checkpoint)),
      rowButton("Diff", name, () => showDiff(id, checkpoint, page.items)),
      h("a", { class: "button quiet", href: files, "aria-label": `Files of ${name}` }, "Files"),
      // An inherited one is another sandbox's to delete.
      checkpoint.sandbox_id === id &&
        rowButton("Delete", name, () => askToDelete(checkpoint, refreshSandbox)),
    ];
  }

  /** The drawing, in words. @param {Entry} entry */
  function descent({ parent }) {
    const from = page.items.find((checkpoint) => checkpoint.id === parent);
    return parent && h("span", { class: "unseen" }, `from ${from ? nameOf(from) : "the template"}`);
  }

  const tree = table(
    {
      label: "Checkpoints",
      empty: "",
      key: (/** @type {Entry & { slice: import("./graph.js").Slice }} */ it) => it.id,
    },
    [
      ["Tree", (it) => [drawSlice(it.slice, it.kind), descent(it)], "graph"],
      ["Checkpoint", (it) => h("span", { class: it.kind }, it.label), "name"],
      ["Id", (it) => it.checkpoint?.id, "faint mono spare"],
      ["Holds", (it) => it.checkpoint && traits(it.checkpoint, id), "stretch"],
      ["Adds", (it) => it.checkpoint && bytes(it.checkpoint.stored_bytes), "number"],
      ["Made", (it) => it.checkpoint && ago(it.checkpoint.created_at), "faint"],
      ["Actions", actions, "actions"],
    ],
  );

  const refresh = poll(signal, trouble, async () => {
    page = await list(["sandboxes", id, "checkpoints"], { signal });
    tree.show({ items: layOut(entries(sandbox, page.items)), more: page.more });
  });
  watch((latest) => {
    sandbox = latest;
    refresh();
  });
  return h("div", { class: "stack" }, trouble.element, tree.element);
}
