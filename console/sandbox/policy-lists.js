// A network policy, in words.

import { rowButton } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { oneLine } from "../ui/format.js";

/** `DEFAULT_ASK_TIMEOUT_S` in crates/model. */
const DEFAULT_ASK_TIMEOUT_S = 300;

/** @typedef {{ text: string, note?: string, action?: Node }} Item */

/** @param {string} title @param {Item[]} items */
function section(title, items) {
  const rows = items.map(({ text, note, action }) => {
    const under = note && h("small", {}, oneLine(note));
    return h("li", {}, h("span", {}, h("span", { class: "mono" }, oneLine(text)), under), action);
  });
  return items.length ? [h("h3", {}, title), h("ul", { "aria-label": title }, ...rows)] : [];
}

/** @param {{ methods?: string[], path_prefix?: string }} rule */
function scope({ methods, path_prefix }) {
  return `${methods?.join(", ") ?? "any method"} ${path_prefix ? `under ${path_prefix}` : "on any path"}`;
}

/** @param {RequestRule} rule */
function requestItem(rule) {
  return { text: rule.host, note: `${rule.action}: ${scope(rule)}` };
}

/** @param {GitGrant} grant */
function gitItem({ host, repository, push = [], delete: deletes }) {
  const may = `read, and push to ${deletes ? "or delete " : ""}${push.join(", ")}`;
  return { text: `${host} ${repository}`, note: push.length ? may : "read only" };
}

/** @param {Injection} rule */
function injectionItem(rule) {
  const { host, aws, ssh, methods, path_prefix } = rule;
  const notes = [
    aws && `AWS signing for ${aws.services.join(", ")}, with the secret ${aws.secret}`,
    ssh && `SSH as ${ssh.user}, with the secret ${ssh.secret}; host key ${ssh.host_key}`,
    (methods || path_prefix) && `only ${scope(rule)}`,
  ];
  return { text: host, note: notes.filter(Boolean).join("; ") };
}

/** @param {Policy} policy @param {(entry: string) => unknown} remove From `allow`. */
export function policyLists(policy, remove) {
  const { allow, ask = [], deny, passthrough, requests = [], git = [], inject } = policy;
  const hosts = (/** @type {string[]} */ entries) => entries.map((text) => ({ text }));
  const remark = (/** @type {string} */ text) => h("p", { class: "faint" }, text);
  const canAsk = ask.length > 0 || requests.some((it) => it.action === "ask");
  return [
    allow.length + ask.length === 0 && remark("Everything is refused."),
    ...section(
      "Allowed",
      allow.map((text) => ({ text, action: rowButton("Remove", text, () => remove(text)) })),
    ),
    ...section("Needs approval", hosts(ask)),
    ...section("Denied", hosts(deny)),
    ...section("Request rules", requests.map(requestItem)),
    requests.length > 0 &&
      remark("The first match decides. A request to these hosts that matches no rule is refused."),
    ...section("Git repositories", git.map(gitItem)),
    ...section("Not inspected", hosts(passthrough)),
    ...section("Credentials added for", inject.map(injectionItem)),
    canAsk && remark(`A person has ${policy.ask_timeout_s ?? DEFAULT_ASK_TIMEOUT_S} s to approve.`),
  ];
}
