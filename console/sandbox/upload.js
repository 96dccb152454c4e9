// Uploads. They go on, and say how they went, wherever the user goes meanwhile.

import { get, isRefusal, upload } from "../api/client.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { bytes, oneLine } from "../ui/format.js";
import { announce, report, withProgress } from "../ui/notices.js";

/** @typedef {{ file: File, path: string }} Upload */

/** A name that cannot be used fails its own upload, and no other. @param {unknown} error */
function unlessAbsent(error) {
  return isRefusal(error, "file_not_found", "invalid_request") ? null : Promise.reject(error);
}

/**
 * Asks first if that would replace anything.
 * @param {string} id @param {Upload[]} uploads @param {() => unknown} then
 */
export async function offerUploads(id, uploads, then) {
  const files = ["sandboxes", id, "files"];
  const taken = await withProgress(async (say) => {
    const found = [];
    for (const { file, path } of uploads) {
      say(`Uploading ${oneLine(file.name)}`);
      const stat = get([...files, "stat"], { query: { path } });
      if (await stat.catch(unlessAbsent)) found.push(file.name);
    }
    return found;
  });
  const send = () => sendAll(files, uploads).then(then);
  if (taken.length === 0) return send();
  const fields = taken.map((name) => h("p", { class: "mono" }, oneLine(name)));
  ask({ title: "Replace what is there?", verb: "Replace", danger: true, fields }, send);
}

/** @param {string[]} files @param {Upload[]} uploads */
async function sendAll(files, uploads) {
  for (const { file, path } of uploads) {
    const name = oneLine(file.name);
    await withProgress((say) => {
      const show = (/** @type {number} */ sent) =>
        say(`Uploading ${name}: ${bytes(sent)} of ${bytes(file.size)}`);
      show(0);
      return upload(files, { path }, file, show);
    }).then(
      () => announce(`Uploaded ${name}`),
      (error) => report(`Uploading ${name}`, error),
    );
  }
}
