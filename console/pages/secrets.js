// The project's secrets, by name. No value can be read back.

import { call, list } from "../api/client.js";
import { follow } from "../api/follow.js";
import { button, field, input, rowButton } from "../ui/controls.js";
import { ask, confirmDelete } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { ago } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { table } from "../ui/table.js";

const KEY_MARK = "PRIVATE KEY-----";
const VALUE_BYTES = 16 << 10;

/**
 * A browser would turn the line breaks in pasted text into spaces, unseen in a password's field. So
 * a private key is kept beside the field, and other text with line breaks is refused.
 */
function valueFields() {
  const trouble = troubleSpot();
  const line = input({ name: "value", type: "password", required: true });
  const chooser = h("input", { type: "file" });
  /** @type {string | undefined} */
  let key;

  /** @param {string} [text] None gives the field back to what is typed. */
  function keep(text) {
    key = text;
    line.required = !key;
    line.placeholder = key ? `An SSH private key of ${key.trim().split("\n").length} lines` : "";
    if (key) line.value = "";
    trouble.show();
  }

  /** @param {Event} event @param {string | null | undefined} text */
  function check(event, text) {
    chooser.value = "";
    keep();
    if (!text || !/[\r\n]/.test(text.trimEnd())) return;
    event.preventDefault();
    if (text.includes(KEY_MARK)) return keep(text);
    trouble.show(
      "The value has line breaks, as only an SSH private key may, so it was not pasted.",
    );
  }

  line.addEventListener("paste", (it) => check(it, it.clipboardData?.getData("text")));
  line.addEventListener("drop", (it) => check(it, it.dataTransfer?.getData("text")));
  line.addEventListener("beforeinput", (it) => check(it, it.data));
  chooser.addEventListener("change", async () => {
    const file = chooser.files?.[0];
    keep();
    if (!file) return;
    const text = file.size <= VALUE_BYTES ? await file.text() : "";
    if (text.includes(KEY_MARK)) return keep(text);
    chooser.value = "";
    trouble.show(`${file.name} is not an SSH private key.`);
  });

  const fields = [
    field("Value", line, "One line, or a pasted SSH private key. It is never shown again."),
    field("Or a private key's file", chooser, "It must have no passphrase."),
    trouble.element,
  ];
  return { fields, read: () => key ?? line.value };
}

/** @param {string | undefined} name @param {() => void} then */
function askToSet(name, then) {
  const hint = name
    ? "Empty keeps its hosts; * allows any."
    : "Empty allows any that a policy names.";
  const value = valueFields();
  const fields = [
    !name && field("Name", input({ name: "name", required: true })),
    ...value.fields,
    field("Hosts", input({ name: "hosts", placeholder: "api.example.com" }), hint),
  ];
  ask({ title: name ? `Replace ${name}` : "New secret", verb: "Save", fields }, async (values) => {
    const chosen = name ?? values.text("name") ?? "";
    const json = { value: value.read(), hosts: values.words("hosts") };
    const headers = { [name ? "If-Match" : "If-None-Match"]: "*" };
    await call("PUT", ["secrets", chosen], { json, headers }).then(then);
  });
}

/** @param {string} name @param {() => void} then */
async function askToLimit(name, then) {
  /** @type {{ items: Secret[] }} */
  const { items } = await list(["secrets"]);
  const hosts = items.find((it) => it.name === name)?.hosts;
  const text = { name: "hosts", rows: 6, required: true, spellcheck: "false" };
  const hint =
    "One on each line; * allows any. To add a host, use an admin key, or Replace the value.";
  const fields = [field("Hosts", h("textarea", text, hosts?.join("\n") ?? "*"), hint)];
  ask({ title: `Hosts of ${name}`, verb: "Save", fields }, (values) =>
    call("PATCH", ["secrets", name], { json: { hosts: values.words("hosts") ?? [] } }).then(then),
  );
}

/** @param {string} name @param {() => void} then */
function askToDelete(name, then) {
  const remove = () => call("DELETE", ["secrets", name]).then(then);
  confirmDelete(name, remove, "Requests to a host whose rules use it will fail.");
}

/** @param {AbortSignal} signal */
export function secretsPage(signal) {
  const trouble = troubleSpot();
  const secrets = table(
    {
      label: "Secrets",
      empty: "No secrets. The gateway adds them to requests, so a sandbox never holds one.",
      key: (/** @type {Secret} */ it) => it.name,
    },
    [
      ["Name", (it) => h("strong", {}, it.name), "name"],
      [
        "May go to",
        (it) => it.hosts?.join(", ") ?? "any host that a policy names",
        "whole stretch",
      ],
      ["Version", (it) => it.version, "number"],
      ["Set", (it) => ago(it.updated_at), "faint"],
      [
        "Actions",
        ({ name }) => [
          rowButton("Hosts", `of ${name}`, () => askToLimit(name, refresh)),
          rowButton("Replace", name, () => askToSet(name, refresh)),
          rowButton("Delete", name, () => askToDelete(name, refresh)),
        ],
        "actions",
      ],
    ],
  );
  /** @type {() => void} */
  const refresh = follow(
    signal,
    trouble,
    () => ({ type: "secret.*" }),
    async () => secrets.show(await list(["secrets"], { signal })),
  );
  const create = button("New secret", () => askToSet(undefined, refresh), { class: "primary" });
  return [pageHead("Secrets", create), trouble.element, secrets.element];
}
