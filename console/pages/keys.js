// The project's keys, and what each may do.

import { call, list } from "../api/client.js";
import { follow } from "../api/follow.js";
import { button, field, input, rowButton, select } from "../ui/controls.js";
import { ask, confirmDelete, openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { ago, nameOf } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { table } from "../ui/table.js";

/** @type {[Role, string][]} */
const ROLES = [
  ["member", "Member: uses only what it made"],
  ["viewer", "Viewer: changes nothing, and reads no files"],
  ["owner", "Owner: anything in the project"],
];

/** @param {CreatedKey} created */
function reveal(created) {
  const key = input({ readonly: true, value: created.key, class: "mono" });
  /** @type {HTMLDialogElement} */
  const dialog = openDialog(
    `The key ${nameOf(created)}`,
    h(
      "div",
      { class: "stack" },
      field("Key", key, "Copy it now: it is never shown again."),
      h(
        "footer",
        {},
        button("Done", () => dialog.close()),
      ),
    ),
  );
  key.select();
}

/** @param {() => void} then */
function askToCreate(then) {
  const fields = [
    field("Name", input({ name: "name", required: true })),
    field("Role", select("role", ROLES)),
    h(
      "p",
      { class: "faint" },
      "A key expires no later than the one that made it, so this one expires with your console session. ",
      "For a lasting one, run warren key create.",
    ),
  ];
  ask({ title: "New key", verb: "Create", fields }, async (values) => {
    const json = { name: values.text("name"), role: values.text("role") };
    reveal(await call("POST", ["keys"], { json }));
    then();
  });
}

/** @param {Key} key @param {() => void} then */
function askToDelete(key, then) {
  const remove = () => call("DELETE", ["keys", key.id]).then(then);
  confirmDelete(nameOf(key), remove, "Its requests and console sessions end. What it made stays.");
}

/** @param {AbortSignal} signal */
export function keysPage(signal) {
  const trouble = troubleSpot();
  /** @type {Map<string | null, string>} */
  let names = new Map();
  const keys = table({ label: "Keys", empty: "No keys.", key: (/** @type {Key} */ it) => it.id }, [
    ["Name", (it) => h("strong", {}, it.name ?? "–"), "name"],
    ["Role", (it) => (it.admin ? "admin" : it.role)],
    ["Id", (it) => it.id, "faint mono"],
    ["Only for", (it) => it.sandbox_id, "faint mono"],
    ["Made by", (it) => names.get(it.created_by) ?? it.created_by, "rest"],
    ["Created", (it) => ago(it.created_at), "faint"],
    ["Expires", (it) => (it.expires_at ? ago(it.expires_at) : "never"), "faint"],
    ["Actions", (it) => rowButton("Delete", nameOf(it), () => askToDelete(it, refresh)), "actions"],
  ]);
  /** @type {() => void} */
  const refresh = follow(
    signal,
    trouble,
    () => ({ type: "key.*" }),
    async () => {
      /** @type {{ items: Key[] }} */
      const page = await list(["keys"], { signal });
      names = new Map(page.items.map((it) => [it.id, nameOf(it)]));
      keys.show(page);
    },
  );
  const create = button("New key", () => askToCreate(refresh), { class: "primary" });
  return [pageHead("Keys", create), trouble.element, keys.element];
}
