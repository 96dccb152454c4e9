// A table that is redrawn live, without moving the focus or losing a selection.

import { LIST_ITEMS } from "../api/client.js";
import { controlsIn, h, update } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * @template T
 * @typedef {[heading: string, cell: (item: T) => Child | Child[], style?: string]} Column
 */

/**
 * @template T
 * @param {{ label: string, empty: string, key: (item: T) => string }} about
 * @param {Column<T>[]} columns Those of the styles `actions` and `graph` hide their headings.
 */
export function table({ label, empty, key }, columns) {
  const headings = columns.map(([heading, , style]) =>
    h("th", { scope: "col", class: style }, h("span", {}, heading)),
  );
  const body = h("tbody", { onkeydown: moveByArrows });
  const foot = h("p", { class: "foot" }, "Loading…");
  const grid = h(
    "table",
    { "aria-label": label, tabindex: -1 },
    h("thead", {}, h("tr", {}, ...headings)),
    body,
  );
  /** @type {Map<string, HTMLTableRowElement>} */
  let rows = new Map();

  /** @param {{ items: T[], more?: boolean }} page */
  function show({ items, more }) {
    const before = rows;
    const focused = [...body.rows].findIndex((row) => row.matches(":focus-within"));
    rows = new Map();
    for (const item of items) {
      const row =
        before.get(key(item)) ??
        h(
          "tr",
          {},
          ...columns.map(([heading, , style]) =>
            h("td", { class: style, "data-heading": heading }),
          ),
        );
      [...row.cells].forEach((cell, index) => {
        update(cell, ...[columns[index]?.[1](item)].flat());
      });
      rows.set(key(item), row);
    }
    for (const [id, row] of before) if (!rows.has(id)) row.remove();
    let next = body.firstChild;
    for (const row of rows.values()) {
      if (row === next) next = row.nextSibling;
      else body.insertBefore(row, next);
    }
    if (focused >= 0 && !body.matches(":focus-within")) focusNear(focused);
    update(foot, items.length === 0 ? empty : more && `Only the first ${LIST_ITEMS} are listed.`);
  }

  /** For when the control that had the focus has gone. @param {number} index Of its row. */
  function focusNear(index) {
    const all = [...body.rows];
    const nearest = [...all.slice(index), ...all.slice(0, index).reverse()];
    (nearest.flatMap(controlsIn)[0] ?? grid).focus();
  }

  return { element: h("div", { class: "table" }, grid, foot), body, show };
}

/** Up and Down go to the nearest row that has a control, in the same place. @param {Event} event */
function moveByArrows(event) {
  if (!(event instanceof KeyboardEvent && event.target instanceof HTMLElement)) return;
  if (event.key !== "ArrowDown" && event.key !== "ArrowUp") return;
  const way = event.key === "ArrowDown" ? "nextElementSibling" : "previousElementSibling";
  const start = event.target.closest("tr");
  const place = start ? controlsIn(start).indexOf(event.target) : 0;
  for (let row = start?.[way]; row; row = row[way]) {
    const target = controlsIn(row)[place] ?? controlsIn(row).at(-1);
    if (target) {
      event.preventDefault();
      return target.focus();
    }
  }
}
