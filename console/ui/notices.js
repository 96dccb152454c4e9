// Telling what happened, and why something failed.

import { Refused } from "../api/client.js";
import { fill, h, update } from "./dom.js";
import { plain } from "./format.js";

const KEPT = 4;
const SHOWN_MS = 5000;

/** @param {unknown} error */
export function cause(error) {
  const text = plain(error instanceof Error ? error.message : String(error));
  return error instanceof Refused ? `${text} (${error.code})` : text;
}

/** Leaving a page cancels its requests, which is no failure. @param {unknown} error */
function isCancellation(error) {
  return error instanceof DOMException && error.name === "AbortError";
}

/** @param {HTMLElement} notice */
function post(notice) {
  const board = document.getElementById("notices");
  if (board) fill(board, ...[...board.children, notice].slice(-KEPT));
}

/** @param {string} text */
export function announce(text) {
  const notice = h("p", { class: "notice" }, text);
  post(notice);
  setTimeout(() => notice.remove(), SHOWN_MS);
}

/**
 * Shows what `work` says of itself, for as long as it lasts.
 * @template T @param {(say: (text: string) => void) => Promise<T>} work
 */
export function withProgress(work) {
  const notice = h("p", { class: "notice" });
  post(notice);
  return work((text) => fill(notice, text)).finally(() => notice.remove());
}

/** It stays until it is dismissed. @param {string} action @param {unknown} error */
export function report(action, error) {
  if (isCancellation(error)) return;
  /** @type {HTMLElement} */
  const notice = h(
    "p",
    { class: "notice bad", role: "alert" },
    h("span", {}, h("strong", {}, `${action} failed: `), cause(error)),
    h("button", { class: "quiet", onclick: () => notice.remove() }, "Dismiss"),
  );
  post(notice);
}

/** A place for the error that keeps a view from being up to date. */
export function troubleSpot() {
  const element = h("p", { class: "trouble", role: "alert" });
  return {
    element,
    /** @param {unknown} [error] None clears it. */
    show: (error) => {
      if (!isCancellation(error)) update(element, error !== undefined && cause(error));
    },
  };
}
