// Text that grows, of which only the end is kept.

import { h } from "./dom.js";
import { plain } from "./format.js";

const KEPT_CHARACTERS = 256 * 1024;
const KEPT_PIECES = 5000;
// biome-ignore lint/suspicious/noControlCharactersInRegex: a terminal's colours and titles
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)/g;

/** @param {string} label */
export function output(label) {
  const element = h("pre", { class: "output", role: "log", "aria-label": label, tabindex: 0 });
  let [characters, pieces] = [0, 0];
  let drawing = false;

  /** Follows the end, unless the reader has scrolled away. Measured once a frame, as it is slow. */
  function follow() {
    if (drawing) return;
    drawing = true;
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    requestAnimationFrame(() => {
      drawing = false;
      if (atEnd) element.scrollTop = element.scrollHeight;
    });
  }

  /** @param {string} raw @param {string} [style] */
  function write(raw, style) {
    follow();
    const whole = plain(raw.replace(TERMINAL_CODES, "").replace(/\r+\n?/g, "\n"));
    const text = whole.slice(-KEPT_CHARACTERS);
    if (text !== whole) element.classList.add("cut");
    element.append(h("span", { class: style }, text));
    characters += text.length;
    pieces += 1;
    while (characters > KEPT_CHARACTERS || pieces > KEPT_PIECES) {
      characters -= element.firstChild?.textContent?.length ?? 0;
      pieces -= 1;
      element.firstChild?.remove();
      element.classList.add("cut");
    }
  }

  return { element, write };
}
