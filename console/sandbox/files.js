// A sandbox's directories, as they are or as they were at a checkpoint.

import { call, get, list } from "../api/client.js";
import { button, form, input, rowButton } from "../ui/controls.js";
import { confirmDelete } from "../ui/dialog.js";
import { fill, h, update } from "../ui/dom.js";
import { ago, bytes, nameOf, oneLine } from "../ui/format.js";
import { report, troubleSpot } from "../ui/notices.js";
import { go, href } from "../ui/route.js";
import { table } from "../ui/table.js";
import { untilAwake } from "./awake.js";
import { download, preview } from "./file.js";
import { offerUploads } from "./upload.js";

/** @param {number} mode */
function permissions(mode) {
  return [..."rwxrwxrwx"].map((letter, index) => (mode & (0o400 >> index) ? letter : "-")).join("");
}

/** @param {import("./page.js").View} view */
export function filesTab({ id, pathOf, query, signal }) {
  const tab = pathOf("files");
  const files = ["sandboxes", id, "files"];
  const checkpoint = query.get("checkpoint") ?? undefined;
  let directory = query.get("path") ?? ".";
  const trouble = troubleSpot();
  const notice = h("p", { class: "reason" });
  const viewer = h(
    "div",
    { class: "viewer" },
    h("p", { class: "foot" }, "Choose a file to see it."),
  );
  const place = input({
    name: "path",
    class: "mono grow",
    required: true,
    "aria-label": "Directory",
  });
  const within = (/** @type {string} */ name) => `${directory.replace(/\/$/, "")}/${name}`;

  /** @param {FileInfo} entry */
  function opener({ name, type, link_target }) {
    // The path comes from the name that is shown, so a guest cannot point a row elsewhere.
    const path = within(name);
    if (type === "directory") {
      return h("a", { class: "mono", href: href(tab, { path, checkpoint }) }, `${oneLine(name)}/`);
    }
    const open = async () => {
      // Only trying shows where a link leads. If it is no directory, the read says what is wrong.
      const isDirectory =
        type === "symlink" &&
        (await list([...files, "list"], { query: { path, checkpoint }, signal }).catch(
          () => false,
        ));
      if (isDirectory) go(tab, { path, checkpoint });
      else fill(viewer, ...(await preview(id, { path, checkpoint }, signal)));
    };
    return [
      button(oneLine(name), open, { class: "link mono", disabled: type === "other" }),
      link_target && h("span", { class: "faint mono" }, ` → ${oneLine(link_target)}`),
    ];
  }

  /** @param {FileInfo} entry */
  function actions({ name, type }) {
    const path = within(name);
    const recursive = String(type === "directory");
    const askToDelete = () =>
      confirmDelete(
        `this ${type}`,
        () => call("DELETE", files, { query: { path, recursive } }).then(load),
        h("span", { class: "mono" }, oneLine(path)),
        type === "directory" && "All that is in it goes too.",
      );
    return [
      type === "file" &&
        rowButton("Download", oneLine(name), () => download(id, { path, checkpoint }, name)),
      !checkpoint && rowButton("Delete", oneLine(name), askToDelete),
    ];
  }

  const entries = table(
    {
      label: "Files",
      empty: "The directory is empty.",
      key: (/** @type {FileInfo} */ it) => it.name,
    },
    [
      ["Name", opener, "rest"],
      ["Size", (it) => it.type === "file" && bytes(it.size), "number"],
      ["Mode", (it) => permissions(it.mode), "faint mono"],
      ["Modified", (it) => ago(it.modified_at), "faint"],
      ["Actions", actions, "actions"],
    ],
  );

  async function load() {
    const page = await list([...files, "list"], { query: { path: directory, checkpoint }, signal });
    // Only the guest knows where a relative path starts.
    if (!directory.startsWith("/")) {
      const stat = () =>
        get([...files, "stat"], { query: { path: directory, checkpoint }, signal });
      directory = (page.items[0]?.path.replace(/[^/]*$/, "") ?? (await stat()).path).replace(
        /(.)\/\.?\/?$/,
        "$1",
      );
    }
    if (!place.value) place.value = directory;
    entries.show(page);
    trouble.show();
  }

  async function open() {
    if (checkpoint) {
      const name = nameOf(await get(["checkpoints", checkpoint], { signal }));
      const now = h(
        "a",
        { href: href(tab, { path: query.get("path") ?? undefined }) },
        "Show them as they are now",
      );
      fill(notice, `These are the files at the checkpoint ${name}. `, now);
    } else {
      await untilAwake(id, signal, () =>
        update(notice, "The sandbox is not running. Resume it, or choose Files on a checkpoint."),
      );
      fill(notice);
    }
    await load();
  }

  const picker = h("input", {
    type: "file",
    multiple: true,
    hidden: true,
    onchange: () => offerUpload().catch((error) => report("Upload", error)),
  });

  /** @returns {Promise<unknown>} */
  function offerUpload() {
    const uploads = [...(picker.files ?? [])].map((file) => ({ file, path: within(file.name) }));
    picker.value = "";
    return offerUploads(id, uploads, () => load().catch(trouble.show));
  }

  const bar = form(
    { class: "inline" },
    () => (place.value === directory ? load() : go(tab, { path: place.value, checkpoint })),
    button("Up", () =>
      go(tab, { path: directory.replace(/[^/]+\/?$/, "").replace(/(.)\/$/, "$1"), checkpoint }),
    ),
    place,
    h("button", {}, "List"),
    !checkpoint && button("Upload", () => picker.click()),
    picker,
  );

  if (directory.startsWith("/")) place.value = directory;
  open().catch(trouble.show);
  return h(
    "div",
    { class: "stack grow" },
    bar,
    trouble.element,
    notice,
    h("div", { class: "split" }, entries.element, viewer),
  );
}
