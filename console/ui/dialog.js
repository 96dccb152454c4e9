// Modal dialogs. The browser keeps the focus inside, closes them on Escape, and gives it back.

import { button, form } from "./controls.js";
import { h } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */

/** @param {string} title @param {...Child} children */
export function openDialog(title, ...children) {
  const dialog = h("dialog", { "aria-label": title }, h("h2", {}, title), ...children);
  const close = () => dialog.close();
  addEventListener("hashchange", close);
  dialog.addEventListener("close", () => {
    removeEventListener("hashchange", close);
    dialog.remove();
  });
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** @param {string} what @param {() => Promise<unknown>} remove @param {...Child} effects */
export function confirmDelete(what, remove, ...effects) {
  const fields = effects.map((effect) => effect && h("p", {}, effect));
  ask({ title: `Delete ${what}?`, verb: "Delete", danger: true, fields }, remove);
}

/**
 * A form that stays open, with the cause, if `submit` fails.
 * @param {{ title: string, verb: string, danger?: boolean, fields: Child[] }} question
 * @param {(values: import("./controls.js").Values) => Promise<unknown>} submit
 */
export function ask({ title, verb, danger, fields }, submit) {
  const buttons = h(
    "footer",
    {},
    button("Cancel", () => dialog.close()),
    h("button", { class: danger ? "danger" : "primary" }, verb),
  );
  /** @type {HTMLDialogElement} */
  const dialog = openDialog(
    title,
    form({}, (values) => submit(values).then(() => dialog.close()), ...fields, buttons),
  );
}
