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

/**
 * A browser would turn the line breaks in pasted text into spaces, unseen in a password's field.
 * @param {import("../api/poll.js").Trouble} trouble
 */
function valueInput(trouble) {
  const element = input({ name: "value", type: "password", required: true });
  /** @param {Event} event @param {string | null | undefined} text */
  const check = (event, text) => {
    if (!/[\r\n]/.test(text?.trimEnd() ?? "")) return trouble.show();
    event.preventDefault();
    trouble.show("The value has line breaks, which a header cannot carry, so it was not pasted.");
  };
  element.addEventListener("paste", (it) => check(it, it.clipboardData?.getData("text")));
  element.addEventListener("drop", (it) => check(it, it.dataTransfer?.getData("text")));
  element.addEventListener("beforeinput", (it) => check(it, it.data));
  return element;
}

/** @param {string | undefined} name @param {() => void} then */
function askToSet(name, then) {
  const hint = name
    ? "Empty keeps its hosts; * allows any."
    : "Empty allows any that a policy names.";
  const trouble = troubleSpot();
  const fields = [
    !name && field("Name", input({ name: "name", required: true })),
    field("Value", valueInput(trouble), "It is never shown again."),
    trouble.element,
    field("Hosts", input({ name: "hosts", placeholder: "api.example.com" }), hint),
  ];
  ask({ title: name ? `Replace ${name}` : "New secret", verb: "Save", fields }, async (values) => {
    const chosen = name ?? values.text("name") ?? "";
    const json = { value: values.text("value"), hosts: values.words("hosts") };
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
