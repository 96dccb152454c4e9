// Values, as people read them.

import { h } from "./dom.js";

/** Control characters but for tab and newline, and those that reorder or break a line. */
const MISLEADING = /[^\P{Cc}\t\n]|[\p{Bidi_Control}\u2028\u2029]/gu;

/** @param {string} character */
function spell(character) {
  return `\\u{${character.charCodeAt(0).toString(16)}}`;
}

/** A guest's or a user's text, with what could mislead spelt out. @param {string} text */
export function plain(text) {
  return text.replace(MISLEADING, spell);
}

/** As `plain`, for a name, which must stay on its line. @param {string} text */
export function oneLine(text) {
  return plain(text).replace(/[\t\n]/g, spell);
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  const scaled = count / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} count */
export function mib(count) {
  return bytes(count * 2 ** 20);
}

/** @param {{ vcpus: number, memory_mib: number }} size */
export function size({ vcpus, memory_mib }) {
  return `${vcpus} vCPU · ${mib(memory_mib)}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 2 * 86400) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} d`;
}

/** @param {string} time */
export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const title = new Date(time).toLocaleString();
  const text = seconds < -60 ? title : seconds < 60 ? "just now" : `${duration(seconds)} ago`;
  return h("time", { datetime: time, title }, text);
}

/** With its date, unless that is today. @param {string} time */
export function timeOfDay(time) {
  const date = new Date(time);
  const text = date.toLocaleTimeString([], { hourCycle: "h23" });
  if (date.toDateString() === new Date().toDateString()) return text;
  return `${date.toLocaleDateString([], { month: "short", day: "numeric" })} ${text}`;
}

/** @param {string} time */
export function clock(time) {
  return h("time", { datetime: time, title: new Date(time).toLocaleString() }, timeOfDay(time));
}

/** @param {{ id: string, name: string | null }} object */
export function nameOf({ id, name }) {
  return name ?? id;
}

const HUNG_UP = 129;

/** A shell gives 128 plus a fatal signal's number. @type {Record<number, string>} */
const SIGNALLED = { [HUNG_UP]: "hung up", 130: "interrupted", 137: "killed", 143: "terminated" };

/** In the words of `describe_exit` in crates/model. @param {Exit} exit */
export function ending({ exit_code, timed_out, out_of_memory }) {
  if (timed_out) return "timed out";
  return out_of_memory ? "out of memory" : (SIGNALLED[exit_code] ?? `exit ${exit_code}`);
}

/** Leaving a terminal hangs it up, which is no failure. @param {Exit} exit */
export function outcome(exit) {
  return status(ending(exit), [0, HUNG_UP].includes(exit.exit_code) ? "still" : "bad");
}

/** @type {Record<string, string>} */
const TONES = {
  running: "good",
  ready: "good",
  succeeded: "good",
  starting: "busy",
  pausing: "busy",
  pending: "busy",
  draining: "busy",
  failed: "bad",
  lost: "bad",
};

/** @param {string} word @param {string} [tone] `good`, `busy`, `bad` or `still`. */
export function status(word, tone = TONES[word] ?? "still") {
  return h("span", { class: `status ${tone}` }, word.replaceAll("_", " "));
}
