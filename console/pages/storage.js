// What holds the project's space, and what deleting each thing would free.

import { call, get } from "../api/client.js";
import { follow } from "../api/follow.js";
import { button } from "../ui/controls.js";
import { confirmDelete } from "../ui/dialog.js";
import { h, update } from "../ui/dom.js";
import { bytes, oneLine } from "../ui/format.js";
import { announce, troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { gauge } from "../ui/plot.js";
import { href } from "../ui/route.js";
import { table } from "../ui/table.js";

const CHANGES = "sandbox.deleted,checkpoint.*,template.*";

/** @param {() => void} then */
async function askToPrune(then) {
  /** @type {Prunable} */
  const { items, frees_bytes } = await get(["storage", "prunable"]);
  if (!items.length) return announce("Deleted sandboxes have left nothing to prune.");
  const remove = async () => {
    for (const { id } of items) await call("DELETE", ["checkpoints", id]);
  };
  confirmDelete(
    `${items.length} of the checkpoints that deleted sandboxes left`,
    () => remove().finally(then),
    `That frees at least ${bytes(frees_bytes)}.`,
    "Named ones, snapshots, imports and those in a live sandbox's tree stay.",
  );
}

/** @param {StorageItem} item */
function nameAndLink({ kind, id, name, sandbox_id }) {
  const [text, sandbox] = [oneLine(name ?? id ?? "–"), kind === "sandbox" ? id : sandbox_id];
  return sandbox ? h("a", { href: href(["sandboxes", sandbox, "checkpoints"]) }, text) : text;
}

/** @param {AbortSignal} signal */
export function storagePage(signal) {
  const trouble = troubleSpot();
  const summary = h("span", { class: "faint" });
  let whole = 0;
  const items = table(
    {
      label: "Storage",
      empty: "The project stores nothing.",
      key: (/** @type {StorageItem} */ it) => `${it.kind} ${it.id}`,
    },
    [
      ["Name", nameAndLink, "name"],
      ["Kind", (it) => it.kind.replace("_", " ")],
      ["Holds", (it) => [gauge(it.bytes / whole), bytes(it.bytes)], "figure"],
      ["Deleting frees", (it) => bytes(it.frees_bytes), "number"],
      [
        "Note",
        (it) => it.kind === "checkpoint" && !it.sandbox_id && "its sandbox is deleted",
        "rest faint",
      ],
    ],
  );
  const refresh = follow(
    signal,
    trouble,
    () => ({ type: CHANGES }),
    async () => {
      /** @type {StorageUse} */
      const storage = await get(["storage"], { signal });
      const quota = storage.quota_bytes;
      whole = storage.used_bytes;
      if (quota === null) update(summary, `${bytes(whole)} used`);
      else update(summary, gauge(whole / quota), `${bytes(whole)} of ${bytes(quota)}`);
      items.show(storage);
    },
  );
  const prune = button("Prune", () => askToPrune(refresh));
  return [pageHead("Storage", summary, prune), trouble.element, items.element];
}
