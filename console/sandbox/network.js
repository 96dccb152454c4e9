// A sandbox's network policy, beside the gateway's decisions.

import { call, get, isRefusal, LIST_ITEMS, send, WAIT } from "../api/client.js";
import { poll } from "../api/poll.js";
import { form, input, rowButton } from "../ui/controls.js";
import { h, update } from "../ui/dom.js";
import { clock, oneLine, status } from "../ui/format.js";
import { announce, troubleSpot } from "../ui/notices.js";
import { table } from "../ui/table.js";
import { decide, denials } from "./policy.js";

const KEPT = 500;
const MCP_WARNING =
  "An MCP client uses this sandbox. Add a host to the client's configuration too, or its tools will refuse the sandbox.";

/** @typedef {Decision & { key: string }} Row */
/** @typedef {(change: (policy: Policy) => string[]) => Promise<void>} Edit Gives a new `allow`. */

/** @param {Policy} policy @param {Edit} edit */
function policyLists({ allow, deny, passthrough, inject }, edit) {
  /** @param {string} title @param {string[]} entries @param {(entry: string) => Node} [action] */
  const section = (title, entries, action) => {
    const items = entries.map((it) => h("li", {}, h("span", { class: "mono" }, it), action?.(it)));
    return entries.length ? [h("h3", {}, title), h("ul", { "aria-label": title }, ...items)] : [];
  };
  /** @param {string} entry */
  const remover = (entry) =>
    rowButton("Remove", entry, () => edit(({ allow }) => allow.filter((it) => it !== entry)));
  return [
    allow.length === 0 && h("p", { class: "faint" }, "Everything is refused."),
    ...section("Allowed", allow, remover),
    ...section("Denied", deny),
    ...section("Not inspected", passthrough),
    ...section(
      "Credentials added for",
      inject.map(({ host }) => host),
    ),
  ];
}

/** @param {import("./page.js").View} view */
export function networkTab({ id, signal, watch, refresh }) {
  const path = ["sandboxes", id, "network"];
  const trouble = troubleSpot();
  const lists = h("div", { class: "stack" });
  const remark = h("span", { class: "faint" });
  /** @type {Policy} */
  let current;
  /** What `current` says of each host and port in the log. @type {Map<string, ReturnType<typeof decide>>} */
  const verdicts = new Map();
  /** Newest first. @type {Row[]} */
  let decisions = [];
  let shown = decisions;
  let [cursor, count, missed] = ["", 0, 0];

  /**
   * The API replaces the whole policy, so this starts again if another edit comes between.
   * @type {Edit}
   */
  async function edit(change) {
    const reply = await send("GET", path);
    /** @type {Policy} */
    const policy = await reply.json();
    const json = { ...policy, allow: [...new Set(change(policy))] };
    const headers = { "If-Match": reply.headers.get("ETag") ?? "" };
    await call("PUT", path, { json, headers }).then(refresh, (error) =>
      isRefusal(error, "precondition_failed") && headers["If-Match"]
        ? edit(change)
        : Promise.reject(error),
    );
  }

  /** `deny` wins over `allow`, so this adds nothing that would have no effect. @param {string[]} entries */
  async function allow(entries) {
    /** @type {string[]} */
    let exceptions = [];
    await edit((policy) => {
      exceptions = entries.flatMap((entry) => {
        const { entries: denied, whole } = denials(policy, entry);
        if (!whole) return denied;
        throw new Error(`${entry} stays refused while the policy denies ${denied.join(", ")}.`);
      });
      return [...policy.allow, ...entries];
    });
    const but =
      exceptions.length > 0 ? `, but ${[...new Set(exceptions)].join(", ")} stays denied` : "";
    announce(`Allowed ${entries.join(", ")}${but}`);
  }

  /** @param {Row} decision */
  function remedy({ allow: entry, host, port }) {
    if (entry === null) return null;
    const verdict = verdicts.get(`${host}:${port}`) ?? decide(current, { host, port });
    verdicts.set(`${host}:${port}`, verdict);
    if (verdict.deniedBy) return h("span", { class: "faint" }, `now denied by ${verdict.deniedBy}`);
    if (verdict.allowed) return h("span", { class: "faint" }, "now allowed");
    const permit = rowButton("Allow", entry, () => allow([entry]), "leading");
    permit.title = `Adds ${entry} to the policy`;
    return permit;
  }

  const log = table(
    {
      label: "Gateway log",
      empty: "The sandbox has not tried to reach anything.",
      key: (/** @type {Row} */ it) => it.key,
    },
    [
      ["Time", (it) => clock(it.time), "faint"],
      ["Decision", (it) => status(it.reason, it.allowed ? "good" : "bad")],
      ["Kind", (it) => it.kind, "faint"],
      // In full: the end of a name says whose it is.
      ["Host", (it) => oneLine(it.port ? `${it.host}:${it.port}` : it.host), "mono whole"],
      ["Detail", (it) => h("span", { title: it.detail }, oneLine(it.detail)), "rest faint"],
      ["Actions", remedy, "actions"],
    ],
  );

  function draw() {
    // Or a guest could slide a host of its choice under the pointer, just before a click.
    if (!log.body.matches(":hover")) shown = decisions;
    log.show({ items: shown });
    const dropped = count + missed - decisions.length;
    const older = dropped > 0 && `${dropped} older decisions are not shown.`;
    update(remark, shown === decisions ? older : "New decisions wait while you point at the log.");
  }

  watch(({ network, metadata }) => {
    if (verdicts.size > KEPT || JSON.stringify(network) !== JSON.stringify(current))
      verdicts.clear();
    current = network;
    const warning = "mcp" in metadata && h("p", { class: "reason" }, MCP_WARNING);
    update(lists, ...policyLists(network, edit), warning);
    if (cursor) draw();
  });
  log.body.addEventListener("pointerleave", draw);
  poll(signal, trouble, async () => {
    const options = { query: { cursor, limit: LIST_ITEMS }, headers: cursor ? WAIT : {}, signal };
    /** @type {Stretch<Decision>} */
    const stretch = await get([...path, "log"], options);
    const fresh = stretch.items.map((decision) => ({ ...decision, key: String(count++) }));
    if (fresh.length) decisions = [...fresh.reverse(), ...decisions].slice(0, KEPT);
    missed += stretch.missed;
    cursor = stretch.next_cursor ?? "";
    draw();
  });

  const host = input({
    name: "hosts",
    class: "mono grow",
    required: true,
    "aria-label": "Host to allow",
    placeholder: "api.example.com",
  });
  const add = form(
    { class: "inline" },
    async (values) => {
      await allow(values.words("hosts") ?? []);
      host.value = "";
    },
    host,
    h("button", {}, "Add"),
  );

  return h(
    "div",
    { class: "aside" },
    h("div", { class: "stack" }, log.element, trouble.element),
    h("section", { class: "card padded policy" }, h("h2", {}, "Policy"), lists, add, remark),
  );
}
