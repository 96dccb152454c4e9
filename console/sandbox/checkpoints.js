// A sandbox's tree of checkpoints, between its template and its present state.

import { list } from "../api/client.js";
import { delay, PERIOD_MS, poll } from "../api/poll.js";
import { rowButton } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { ago, bytes, oneLine, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { href } from "../ui/route.js";
import { table } from "../ui/table.js";
import { askToCheckpoint, askToDelete, askToFork, askToRollBack } from "./checkpoint-actions.js";
import { titler } from "./checkpoint-titles.js";
import { showDiff } from "./diff.js";
import { drawSlice, layOut } from "./graph.js";

/**
 * @typedef {import("./checkpoint-titles.js").Titled} Titled
 *
 * @typedef {object} Entry A node of the tree.
 * @property {string} id
 * @property {string | undefined} parent
 * @property {string} label
 * @property {"now" | "explicit" | "automatic" | "template"} kind
 * @property {Titled} [checkpoint]
 */

/** @param {Sandbox} sandbox @param {Titled[]} checkpoints Newest first. @returns {Entry[]} */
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
        label: checkpoint.title,
        kind: checkpoint.automatic ? "automatic" : "explicit",
        checkpoint,
      }),
    ),
    { id: "template", parent: undefined, label: `Template ${sandbox.template}`, kind: "template" },
  ];
}

/** @param {Checkpoint} checkpoint @param {string} sandbox */
function traits({ has_memory, sandbox_id, replicated, note }, sandbox) {
  return [
    h("span", { class: "badge" }, has_memory ? "memory + disk" : "disk only"),
    sandbox_id !== sandbox && h("span", { class: "badge" }, "inherited"),
    replicated !== undefined &&
      (replicated ? status("replicated", "good") : status("not replicated", "busy")),
    note && h("span", { class: "note", title: oneLine(note) }, oneLine(note)),
  ];
}

/** @param {import("./page.js").View} view */
export function checkpointsTab({ id, pathOf, signal, watch, refresh: refreshSandbox }) {
  const trouble = troubleSpot();
  /** @type {Sandbox} */
  let sandbox;
  /** @type {{ items: Titled[], more: boolean }} */
  let page = { items: [], more: false };
  /** The steps are read again only when the checkpoints are others. */
  let titles = { of: "", add: (/** @type {Checkpoint} */ it) => ({ ...it, title: it.id }) };

  /** @param {Entry} entry */
  function actions({ kind, checkpoint }) {
    if (kind === "now") {
      return [
        rowButton("Checkpoint", "now", () => askToCheckpoint(id, refreshSandbox), "leading"),
        rowButton("Fork", "now", () => askToFork(id)),
      ];
    }
    if (!checkpoint) return [];
    const name = checkpoint.title;
    const state = { title: `“${name}”`, from: { checkpoint: checkpoint.id } };
    const files = href(pathOf("files"), { checkpoint: checkpoint.id });
    return [
      rowButton("Roll back", `to ${name}`, () => askToRollBack(id, checkpoint, refreshSandbox)),
      rowButton("Fork", name, () => askToFork(id, state)),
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
    return parent && h("span", { class: "unseen" }, `from ${from?.title ?? "the template"}`);
  }

  const tree = table(
    {
      label: "Checkpoints",
      empty: "",
      key: (/** @type {Entry & { slice: import("./graph.js").Slice }} */ it) => it.id,
    },
    [
      ["Tree", (it) => [drawSlice(it.slice, it.kind), descent(it)], "graph"],
      ["Checkpoint", (it) => h("span", { class: it.kind, title: it.label }, it.label), "name"],
      ["Id", (it) => it.checkpoint?.id, "faint mono spare"],
      ["Holds", (it) => it.checkpoint && traits(it.checkpoint, id), "rest holds"],
      ["Adds", (it) => it.checkpoint && bytes(it.checkpoint.stored_bytes), "number"],
      ["Made", (it) => it.checkpoint && ago(it.checkpoint.created_at), "faint"],
      ["Actions", actions, "actions"],
    ],
  );

  // `watch` tells of every change but that a checkpoint has been replicated.
  /** @param {AbortSignal} signal */
  const rest = (signal) =>
    delay(page.items.some((it) => it.replicated === false) ? PERIOD_MS : 30 * PERIOD_MS, signal);
  const refresh = poll(
    signal,
    trouble,
    async () => {
      /** @type {{ items: Checkpoint[], more: boolean }} */
      const { items, more } = await list(["sandboxes", id, "checkpoints"], { signal });
      const ids = items.map((it) => it.id).join();
      if (ids !== titles.of) titles = { of: ids, add: await titler(id, items, signal) };
      page = { items: items.map(titles.add), more };
      tree.show({ items: layOut(entries(sandbox, page.items)), more: page.more });
    },
    rest,
  );
  watch((latest) => {
    sandbox = latest;
    refresh();
  });
  return h("div", { class: "stack" }, trouble.element, tree.element);
}
