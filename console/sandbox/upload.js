// Uploads. They go on, and say how they went, wherever the user goes meanwhile.

import { get, isRefusal, upload } from "../api/client.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { bytes, oneLine } from "../ui/format.js";
import { announce, cause, report, withProgress } from "../ui/notices.js";

/** @typedef {{ file: File, path: string, error?: unknown }} Upload One's error stops no other. */

/**
 * Asks first if that would replace anything.
 * @param {string} id @param {Upload[]} uploads @param {() => unknown} then
 */
export async function offerUploads(id, uploads, then) {
  const files = ["sandboxes", id, "files"];
  /** @type {string[]} */
  const taken = [];
  await withProgress(async (say) => {
    for (const it of uploads) {
      say(`Uploading ${oneLine(it.file.name)}`);
      try {
        await get([...files, "stat"], { query: { path: it.path } });
        taken.push(it.path);
      } catch (error) {
        if (!isRefusal(error, "file_not_found")) it.error = error;
      }
    }
  });
  const send = () => sendAll(files, uploads).then(then);
  if (taken.length === 0) return send();
  const fields = [
    ...taken.map((path) => h("p", { class: "mono" }, oneLine(path))),
    uploads.length > taken.length && h("p", {}, "If you cancel, none of the files is uploaded."),
  ];
  ask({ title: "Replace what is there?", verb: "Replace", danger: true, fields }, send);
}

/** @param {string[]} files @param {Upload[]} uploads */
async function sendAll(files, uploads) {
  await withProgress(async (say) => {
    for (const it of uploads.filter(({ error }) => !error)) {
      const show = (/** @type {number} */ sent) =>
        say(`Uploading ${oneLine(it.file.name)}: ${bytes(sent)} of ${bytes(it.file.size)}`);
      show(0);
      await upload(files, { path: it.path }, it.file, show).catch((error) => {
        it.error = error;
      });
    }
  });
  // One notice for each outcome, since a notice for each file would push the others off the board.
  const sent = uploads.filter(({ error }) => !error).map(({ file }) => oneLine(file.name));
  const failures = uploads.flatMap(({ file, error }) =>
    error ? `${oneLine(file.name)}: ${cause(error)}` : [],
  );
  if (sent.length > 0) announce(`Uploaded ${sent.join(", ")}`);
  if (failures.length > 0) {
    report(`Uploading ${failures.length} of ${uploads.length}`, failures.join("\n"));
  }
}
