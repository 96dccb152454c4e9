// Buttons, fields and forms, which show that they are at work and why they failed.

import { RANGES } from "../api/limits.js";
import { h } from "./dom.js";
import { report, troubleSpot } from "./notices.js";

/**
 * Unlike `disabled`, this lets the control keep the focus.
 * @param {HTMLElement} control @param {() => unknown} work
 */
async function whileBusy(control, work) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    await work();
  } finally {
    control.ariaBusy = null;
  }
}

/** @param {string} label @param {() => unknown} action @param {import("./dom.js").Attributes} attributes */
export function button(label, action, attributes = {}) {
  const onclick = () => whileBusy(element, action).catch((error) => report(label, error));
  /** @type {HTMLButtonElement} */
  const element = h("button", { type: "button", onclick, ...attributes }, label);
  return element;
}

/**
 * One of a row's buttons, which a screen reader must be able to tell from the other rows'.
 * @param {string} label @param {string} subject @param {() => unknown} action
 * @param {"leading" | ""} style The leading one is what the row is there for.
 */
export function rowButton(label, subject, action, style = "") {
  const element = button(label, action, {
    class: `quiet ${style}`,
    "aria-label": `${label} ${subject}`,
  });
  // By a double click's second half, another row may have moved under the pointer.
  element.addEventListener("click", (it) => it.detail > 1 && it.stopImmediatePropagation(), true);
  return element;
}

/** For names, paths and code. @param {import("./dom.js").Attributes} attributes */
export function input(attributes) {
  return h("input", { autocomplete: "off", spellcheck: "false", ...attributes });
}

/** @param {string} label @param {HTMLElement} control @param {string} [hint] */
export function field(label, control, hint) {
  control.ariaLabel = label;
  if (hint) control.ariaDescription = hint;
  return h("label", { class: "field" }, label, control, hint && h("small", {}, hint));
}

/**
 * @param {string} label @param {keyof typeof RANGES} name The API's.
 * @param {import("./dom.js").Attributes} attributes
 */
export function numberField(label, name, attributes) {
  const [min, max] = RANGES[name];
  const rule = `must be a whole number from ${min} to ${max}`;
  return field(label, input({ name, type: "number", min, max, "data-rule": rule, ...attributes }));
}

/** @param {string} name @param {string} label @param {boolean} checked */
export function checkbox(name, label, checked) {
  return h("label", { class: "check" }, h("input", { type: "checkbox", name, checked }), label);
}

/** @param {string} name @param {[value: string, label: string][]} choices @param {string} [chosen] */
export function select(name, choices, chosen) {
  const options = choices.map(([value, label]) =>
    h("option", { value, selected: value === chosen }, label),
  );
  return h("select", { name }, ...options);
}

/** What a form holds. A field that is empty is `undefined`, which leaves it to the API's default. */
export class Values {
  /** @param {HTMLFormElement} form */
  constructor(form) {
    this.data = new FormData(form);
  }

  /** @param {string} name */
  text(name) {
    return String(this.data.get(name) ?? "") || undefined;
  }

  /** @param {string} name */
  number(name) {
    return this.text(name) === undefined ? undefined : Number(this.text(name));
  }

  /** @param {string} name */
  words(name) {
    return this.text(name)?.match(/[^\s,]+/g) ?? undefined;
  }

  /** @param {string} name */
  checked(name) {
    return this.data.has(name);
  }
}

/**
 * The form's values, unless a field breaks its constraints. The error then names the field, and
 * gives its `data-rule`.
 * @param {HTMLFormElement} form
 */
function validValues(form) {
  /** @type {HTMLInputElement | null} */
  const invalid = form.querySelector(":invalid");
  if (!invalid) return new Values(form);
  invalid.focus();
  const { valueMissing, badInput } = invalid.validity;
  const rule = valueMissing && !badInput ? "is required" : invalid.dataset.rule;
  throw new Error(`${invalid.ariaLabel} ${rule ?? "is not valid"}.`);
}

/**
 * @param {import("./dom.js").Attributes} attributes @param {(values: Values) => unknown} submit
 * @param {...import("./dom.js").Child} children With a submit button among them.
 */
export function form(attributes, submit, ...children) {
  const trouble = troubleSpot();
  const element = h("form", { novalidate: true, ...attributes }, ...children, trouble.element);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    trouble.show();
    whileBusy(event.submitter ?? element, () => submit(validValues(element))).catch((error) =>
      element.isConnected ? trouble.show(error) : report("The request", error),
    );
  });
  return element;
}
