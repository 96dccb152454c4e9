// How a step is described, in the timeline's rows and in its viewer.

import { h } from "../ui/dom.js";
import { oneLine, outcome, status } from "../ui/format.js";

/** In the words of `warren history`. @param {Step} step */
export function stepOutcome({ kind, exit_code, ended_at, timed_out }) {
  if (exit_code === null) return status(ended_at ? "unfinished" : "running", "busy");
  if (exit_code === 0) return status("ok", "good");
  return kind === "command" ? outcome({ exit_code, timed_out }) : status("failed");
}

/** @param {Step} step @param {string} sandbox The one whose history it is in. */
export function stepMarks({ undone, changed, outside, sandbox_id }, sandbox) {
  return [
    undone && h("span", { class: "badge undone" }, "undone"),
    changed && h("span", { class: "badge" }, "changed files"),
    outside.length > 0 && h("span", { class: "badge outside" }, "sent outside"),
    sandbox_id !== sandbox && h("span", { class: "badge" }, "inherited"),
  ];
}

/** @param {{ outside: Outside[], outside_truncated: boolean }} sent @param {string} label */
export function outsideList({ outside, outside_truncated }, label) {
  const lines = outside.map(({ host, port, method, path, volume }) => {
    const sent = `${method ?? "connection to"} ${host}:${port}${path ?? ""}`;
    return h("li", {}, oneLine(volume ? `write to volume ${volume}` : sent));
  });
  const rest = outside_truncated && h("li", { class: "faint" }, "and more, which are not listed");
  return h("ul", { class: "requests mono", tabindex: 0, "aria-label": label }, ...lines, rest);
}
