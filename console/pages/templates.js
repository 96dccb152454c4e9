// The project's templates, and the builds that this tab has seen.

import { call, get, hasEnded, isFinal, list } from "../api/client.js";
import { follow } from "../api/follow.js";
import { askToCreate } from "../sandbox/lifecycle.js";
import { button, field, form, input, rowButton } from "../ui/controls.js";
import { confirmDelete } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { ago, bytes, mib, size } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { go, href } from "../ui/route.js";
import { table } from "../ui/table.js";
import { askToBuild, buildStatus, recentBuilds } from "./builds.js";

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
      [
        "Name",
        (it) => [h("strong", {}, it.name), it.shared && h("span", { class: "badge" }, "shared")],
        "name",
      ],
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

  /** Null for one that the server has forgotten. @type {Map<string, Operation | null>} */
  const operations = new Map();
  /** @param {import("./builds.js").Build} build */
  function stateOf({ id }) {
    const operation = operations.get(id);
    return operation ? buildStatus(operation) : operation === null && "no longer known";
  }

  const builds = table(
    {
      label: "Builds",
      empty: "No build has been started from this tab.",
      key: (/** @type {import("./builds.js").Build} */ it) => it.id,
    },
    [
      ["Template", (it) => h("a", { href: href(["templates", it.id]) }, it.name), "name"],
      ["State", stateOf],
      ["Operation", (it) => it.id, "rest faint mono"],
      ["Started", (it) => ago(it.started_at), "faint"],
      ["Actions", (it) => rowButton("Edit", `build ${it.id}`, () => askToBuild(it)), "actions"],
    ],
  );

  const refresh = follow(
    signal,
    trouble,
    () => ({ type: "template.*" }),
    async () => {
      templates.show(await list(["templates"], { signal }));
      for (const { id } of recentBuilds()) {
        const known = operations.get(id);
        if (known === null || (known && hasEnded(known))) continue;
        const asking = get(["operations", id], { signal });
        operations.set(id, await asking.catch((it) => (isFinal(it) ? null : Promise.reject(it))));
      }
      builds.show({ items: recentBuilds() });
    },
  );

  const idRule = { pattern: "[a-z0-9]+", "data-rule": "must be an id, in letters and digits" };
  const find = form(
    { class: "inline" },
    (values) => go(["templates", values.text("id") ?? ""]),
    field("Another build's operation", input({ name: "id", required: true, ...idRule })),
    h("button", {}, "Show log"),
  );

  return [
    pageHead(
      "Templates",
      button("Build a template", () => askToBuild(), { class: "primary" }),
    ),
    trouble.element,
    templates.element,
    h("header", { class: "head" }, h("h2", {}, "Builds"), find),
    builds.element,
  ];
}
