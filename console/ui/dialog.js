// Modal dialogs. The browser keeps the focus inside, closes them on Escape, and gives it back.

import { button, form } from "./controls.js";
import { fill, h } from "./dom.js";
import { withProgress } from "./notices.js";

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
 * A form that stays open, with the cause, if `submit` fails. A request that has been sent cannot
 * be called back, so there is no Cancel while it works, and closing the dialog says that it goes on.
 * @param {{ title: string, verb: string, danger?: boolean, fields: Child[] }} question
 * @param {(values: import("./controls.js").Values) => Promise<unknown>} submit
 */
export function ask({ title, verb, danger, fields }, submit) {
  /** @type {Promise<unknown> | undefined} */
  let working;
  const leave = button("Cancel", () => dialog.close());
  const confirm = h("button", { class: danger ? "danger" : "primary" }, verb);

  /** @param {import("./controls.js").Values} values */
  async function work(values) {
    fill(leave, "Continue in the background");
    try {
      working = submit(values);
      await working;
    } finally {
      working = undefined;
      fill(leave, "Cancel");
    }
    dialog.close();
  }

  /** @type {HTMLDialogElement} */
  const dialog = openDialog(title, form({}, work, ...fields, h("footer", {}, leave, confirm)));
  dialog.addEventListener("close", () => {
    if (!working) return;
    withProgress(async (say) => {
      say(`Still at work: ${title.replace(/\?$/, "")}`);
      // The form reports a failure.
      await working?.catch(() => {});
    });
  });
}
