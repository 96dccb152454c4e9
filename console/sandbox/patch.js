// What one step changed, as a coloured patch.

import { readStart } from "../api/client.js";
import { h } from "../ui/dom.js";
import { plain } from "../ui/format.js";

const SHOWN_BYTES = 256 * 1024;
const SHOWN_LINES = 2000;

/** @type {Record<string, string>} */
const HUNK_STYLES = { "+": "added", "-": "removed", "@": "hunk" };

/** @param {string[]} lines */
function colour(lines) {
  // Within a hunk, "--- x" is a removed line and no file's header.
  let inHunk = false;
  return lines.map((line) => {
    const startsFile = line.startsWith("diff ");
    inHunk = !startsFile && (inHunk || line.startsWith("@@"));
    const style = inHunk ? HUNK_STYLES[line.charAt(0)] : startsFile ? "file" : "faint";
    return h("span", { class: style }, plain(line.replace(/\r\n$/, "\n")));
  });
}

/**
 * The server launches two VMs for this, so it must never be polled.
 * @param {string} sandbox @param {number} step @param {AbortSignal} signal
 */
export async function loadPatch(sandbox, step, signal) {
  const options = { query: { step, format: "patch", binary: "false" }, signal };
  const { content, cut } = await readStart(["sandboxes", sandbox, "diff"], SHOWN_BYTES, options);
  const lines = (await content.text()).match(/[^\n]*\n|[^\n]+/g);
  if (!lines) return [h("p", { class: "faint" }, "No file's content differs.")];
  const attributes = { class: "patch", tabindex: 0, role: "region", "aria-label": "Patch" };
  const rest = `Only its start is shown. For all of it: warren diff ${sandbox} --step ${step} --patch`;
  return [
    h("pre", attributes, ...colour(lines.slice(0, SHOWN_LINES))),
    (cut || lines.length > SHOWN_LINES) && h("p", { class: "faint" }, rest),
  ];
}
