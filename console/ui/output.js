// Text that grows, of which only the end is kept. A flood must leave the page able to stop it.

import { h } from "./dom.js";
import { plain } from "./format.js";

const KEPT_CHARACTERS = 256 * 1024;
/** Old output is dropped in pieces: lines, or parts of long ones. */
const KEPT_PIECES = 2000;
const PIECE = /[^\n]{1,4096}\n?|\n/g;
const DRAWING_MS = 150;
// biome-ignore lint/suspicious/noControlCharactersInRegex: a terminal's colours and titles
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)/g;

/** A program's output, without what only a terminal would understand. @param {string} raw */
export function readable(raw) {
  return plain(raw.replace(TERMINAL_CODES, "").replace(/\r+\n?/g, "\n"));
}

/** @param {string} raw */
function piecesOf(raw) {
  return readable(raw).match(PIECE) ?? [];
}

/** @param {string} label */
export function output(label) {
  const element = h("pre", { class: "output", role: "log", "aria-label": label, tabindex: 0 });
  /** Written, and not yet drawn. @type {{ raw: string, style: string | undefined }[]} */
  let waiting = [];
  let [waitingCharacters, drawnCharacters] = [0, 0];

  function draw() {
    const wasAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    const pieces = waiting.flatMap(({ raw, style }) =>
      piecesOf(raw)
        .slice(-KEPT_PIECES - 1)
        .map((text) => ({ text, style })),
    );
    [waiting, waitingCharacters] = [[], 0];
    // One too many, so that the cut is noticed below.
    for (const { text, style } of pieces.slice(-KEPT_PIECES - 1)) {
      element.append(h("span", { class: style }, text));
      drawnCharacters += text.length;
    }
    let surplus = element.childElementCount - KEPT_PIECES;
    while (surplus-- > 0 || drawnCharacters > KEPT_CHARACTERS) {
      drawnCharacters -= element.firstChild?.textContent?.length ?? 0;
      element.firstChild?.remove();
      element.classList.add("cut");
    }
    if (wasAtEnd) element.scrollTop = element.scrollHeight;
  }

  /** @param {string} raw @param {string} [style] */
  function write(raw, style) {
    if (!raw) return;
    if (waiting.length === 0) setTimeout(draw, DRAWING_MS);
    waiting.push({ raw, style });
    waitingCharacters += raw.length;
    while (waiting[0] && waitingCharacters - waiting[0].raw.length > KEPT_CHARACTERS) {
      waitingCharacters -= waiting[0].raw.length;
      waiting.shift();
      element.classList.add("cut");
    }
  }

  return { element, write };
}
