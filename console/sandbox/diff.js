// The paths that differ between a checkpoint and another state.

import { get } from "../api/client.js";
import { button, field, form, input, select } from "../ui/controls.js";
import { openDialog } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { oneLine } from "../ui/format.js";

const SHOWN = 1000;
const KINDS = /** @type {const} */ (["added", "changed", "removed"]);

/** @param {Diff} diff */
function describe(diff) {
  const changes = KINDS.flatMap((kind) => diff[kind].map((path) => ({ kind, path })));
  changes.sort((one, other) => (one.path < other.path ? -1 : 1));
  const lines = changes
    .slice(0, SHOWN)
    .map(({ kind, path }) => h("li", { class: kind }, h("span", {}, kind), " ", oneLine(path)));
  const counts = KINDS.map((kind) => `${diff[kind].length} ${kind}`).join(", ");
  const cut = diff.truncated || changes.length > SHOWN;
  return [
    h(
      "p",
      { class: "faint", role: "status" },
      counts,
      cut && `. Only ${lines.length} are shown; narrow the path.`,
    ),
    lines.length > 0 &&
      h("ul", { class: "diff", tabindex: 0, "aria-label": "Differences" }, ...lines),
  ];
}

/** @typedef {import("./checkpoint-titles.js").Titled} Titled */

/** @param {string} sandbox @param {Titled} from @param {Titled[]} checkpoints */
export function showDiff(sandbox, from, checkpoints) {
  const closing = new AbortController();
  const result = h("div", { class: "stack" });
  /** @type {[string, string][]} */
  const others = checkpoints.filter(({ id }) => id !== from.id).map((it) => [it.id, it.title]);
  const choice = form(
    { class: "inline" },
    async (values) => {
      const query = { from: from.id, to: values.text("to"), path: values.text("path") };
      fill(result);
      fill(
        result,
        ...describe(await get(["sandboxes", sandbox, "diff"], { query, signal: closing.signal })),
      );
    },
    field("With", select("to", [["", "Now"], ...others])),
    field("Under", input({ name: "path", value: "/", class: "mono", autofocus: true })),
    h("button", { class: "primary" }, "Compare"),
  );
  const close = h(
    "footer",
    {},
    button("Close", () => dialog.close()),
  );
  /** @type {HTMLDialogElement} */
  const dialog = openDialog(`Compare “${from.title}”`, choice, result, close);
  dialog.classList.add("wide");
  dialog.addEventListener("close", () => closing.abort());
}
