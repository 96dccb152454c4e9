// A sandbox's options and metadata.

import { h, update } from "../ui/dom.js";
import { duration, mib, oneLine, plain, size } from "../ui/format.js";

/** @param {string} title @param {[string, string][]} pairs */
function card(title, pairs) {
  const rows = pairs.flatMap(([name, value]) => [
    h("dt", {}, oneLine(name)),
    h("dd", {}, plain(value)),
  ]);
  const body = rows.length ? h("dl", {}, ...rows) : h("p", { class: "faint" }, "None.");
  return h("section", { class: "card padded", "aria-label": title }, h("h2", {}, title), body);
}

/** @param {number} seconds */
function after(seconds) {
  return seconds ? `after ${duration(seconds)}` : "never";
}

/** @param {import("./page.js").View} view */
export function detailsTab({ watch }) {
  const element = h("div", { class: "cards" });
  watch((it) => {
    const interval = it.checkpoint_interval_s;
    update(
      element,
      card("Sandbox", [
        ["Id", it.id],
        ["Template", it.template],
        ["Size", `${size(it)} · ${mib(it.disk_mib)} disk`],
        ["Node", `${it.node}, on ${it.vmm}`],
        ["Created", new Date(it.created_at).toLocaleString()],
      ]),
      card("Schedule", [
        ["Pauses when idle", after(it.idle_timeout_s)],
        ["Wakes on request", it.auto_resume ? "yes" : "no"],
        ["Times out", it.timeout_s ? `${after(it.timeout_s)}: ${it.on_timeout}` : "never"],
        ["After a crash", it.on_crash],
        ["Deleted when paused", after(it.paused_retention_s)],
        ["Next deadline", it.expires_at ? new Date(it.expires_at).toLocaleString() : "none"],
        ["Steps can be undone", it.undo ? "yes" : "no"],
        ["Checkpoints itself", interval ? `every ${duration(interval)}` : "never"],
      ]),
      card(
        "Volumes",
        it.volumes.map(({ name, path, read_only }) => [
          path,
          read_only ? `${name}, read-only` : name,
        ]),
      ),
      card("Metadata", Object.entries(it.metadata)),
    );
  });
  return element;
}
