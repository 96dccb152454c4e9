// The top of a page.

import { h } from "./dom.js";

/** @param {string} title @param {...import("./dom.js").Child} tools */
export function pageHead(title, ...tools) {
  document.title = `${title} · Warren`;
  return h("header", { class: "head" }, h("h1", {}, title), h("div", { class: "tools" }, ...tools));
}
