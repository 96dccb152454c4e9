// For a tab that has no key.

import { signIn } from "../api/session.js";
import { field, form, input } from "../ui/controls.js";
import { h } from "../ui/dom.js";

/** A header can carry nothing else. */
const KEY_RULE = {
  pattern: "\\s*[!-~]+\\s*",
  "data-rule": "must be ASCII, with no spaces. Look for a curly quote that was pasted with it",
};

/** @param {string | null} trouble @param {() => void} then */
export function signInPage(trouble, then) {
  return h(
    "main",
    { class: "sign-in" },
    h("h1", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "Warren"),
    h("p", {}, "Run ", h("code", {}, "warren console"), " to sign in, or paste a key."),
    h("p", { class: "trouble", role: "alert" }, trouble),
    form(
      {},
      (values) => signIn(values.text("key")?.trim() ?? "").then(then),
      field("API key", input({ name: "key", type: "password", required: true, ...KEY_RULE })),
      h("button", { class: "primary" }, "Sign in"),
    ),
  );
}
