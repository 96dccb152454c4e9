// The project's templates, and the builds that this tab has seen.

import { call, list } from "../api/client.js";
import { poll } from "../api/poll.js";
import { askToCreate } from "../sandbox/lifecycle.js";
import { button, field, form, input, rowButton } from "../ui/controls.js";
import { confirmDelete } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { ago, bytes, mib, size } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { go, href } from "../ui/route.js";
import { table } from "../ui/table.js";
import { askToBuild, recentBuilds } from "./build.js";

/** @param {Template} template @param {() => void} then */
function askToDelete({ name }, then) {
  const remove = () => call("DELETE", ["templates", name]).then(then);
  confirmDelete(name, remove, "Sandboxes and templates that came from it are not harmed.");
}

/** @param {AbortSignal} signal */
export function templatesPage(signal) {
  const trouble = troubleSpot();
  const templates = table(
    { label: "Templates", empty: "No templates.", key: (/** @type {Template} */ it) => it.name },
    [
      ["Name", (it) => h("strong", {}, it.name), "name"],
      ["Version", (it) => it.id, "faint mono"],
      ["User", (it) => it.user, "name"],
      ["Size", (it) => `${size(it)} · ${mib(it.disk_mib)} disk`, "rest faint"],
      ["Stored", (it) => bytes(it.stored_bytes), "number"],
      ["Built", (it) => ago(it.created_at), "faint"],
      [
        "Actions",
        (it) => [
          rowButton("New sandbox", `from ${it.name}`, () => askToCreate(it.name)),
          rowButton("Delete", it.name, () => askToDelete(it, () => refresh())),
        ],
        "actions",
      ],
    ],
  );
  const refresh = poll(signal, trouble, async () => {
    templates.show(await list(["templates"], { signal }));
  });

  const builds = table(
    {
      label: "Builds",
      empty: "No build has been started from this tab.",
      key: (/** @type {import("./build.js").Build} */ it) => it.id,
    },
    [
      ["Template", (it) => h("a", { href: href(["templates", it.id]) }, it.name), "name"],
      ["Operation", (it) => it.id, "rest faint mono"],
      ["Started", (it) => ago(it.started_at), "faint"],
    ],
  );
  builds.show({ items: recentBuilds() });
  const find = form(
    { class: "inline" },
    (values) => go(["templates", values.text("id") ?? ""]),
    field("Another build's operation", input({ name: "id", pattern: "[a-z0-9]+", required: true })),
    h("button", {}, "Show log"),
  );

  return [
    pageHead("Templates", button("Build a template", askToBuild, { class: "primary" })),
    trouble.element,
    templates.element,
    h("header", { class: "head" }, h("h2", {}, "Builds"), find),
    builds.element,
  ];
}
