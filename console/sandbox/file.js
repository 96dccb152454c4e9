// One file's contents. The guest may lie about its size, so only what arrives is counted.

import { readStart } from "../api/client.js";
import { h } from "../ui/dom.js";
import { bytes, oneLine, plain } from "../ui/format.js";

const PREVIEW_BYTES = 256 * 1024;
/** A download is held in memory, since a plain link could not carry the key. */
const DOWNLOAD_BYTES = 256 * 1024 * 1024;

/** @typedef {{ path: string, checkpoint: string | undefined }} Place */

/** @param {string} sandbox @param {Place} query @param {number} limit @param {AbortSignal} [signal] */
function read(sandbox, query, limit, signal) {
  return readStart(["sandboxes", sandbox, "files"], limit, { query, signal });
}

/** @param {string} sandbox @param {Place} place @param {AbortSignal} signal */
export async function preview(sandbox, place, signal) {
  const { content, cut } = await read(sandbox, place, PREVIEW_BYTES, signal);
  const text = await content.text();
  const extent = h("span", { class: "faint" }, cut && "the first ", bytes(content.size));
  return [
    h("header", {}, h("h2", { class: "mono" }, oneLine(place.path)), extent),
    text.includes("\0")
      ? h("p", { class: "foot" }, "It is not text.")
      : h(
          "pre",
          { class: "output", tabindex: 0, role: "region", "aria-label": "Contents" },
          plain(text.replaceAll("\r\n", "\n")),
        ),
  ];
}

/** @param {string} sandbox @param {Place} place @param {string} name */
export async function download(sandbox, place, name) {
  const { content, cut } = await read(sandbox, place, DOWNLOAD_BYTES);
  if (cut) throw new Error(`the file is over ${bytes(DOWNLOAD_BYTES)}; use warren cp`);
  const url = URL.createObjectURL(content);
  h("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}
