// A sandbox's network policy, beside the gateway's decisions.

import { watchApprovals } from "../api/approvals.js";
import { call, get, isRefusal, LIST_ITEMS, list, send, WAIT } from "../api/client.js";
import { poll } from "../api/poll.js";
import { form, input, rowButton } from "../ui/controls.js";
import { h, update } from "../ui/dom.js";
import { clock, oneLine, status } from "../ui/format.js";
import { announce, troubleSpot } from "../ui/notices.js";
import { table } from "../ui/table.js";
import { approvalList } from "./approval-list.js";
import { asks, decide, denials } from "./policy.js";
import { policyLists } from "./policy-lists.js";

const KEPT = 500;
const MCP_WARNING =
  "An MCP client uses this sandbox. Add a host to the client's configuration too, or its tools will refuse the sandbox.";

/** @typedef {Decision & { key: string }} Row */
/** @typedef {(change: (policy: Policy) => string[]) => Promise<void>} Edit Gives a new `allow`. */

/** @param {string} id @param {AbortSignal} signal */
function pendingApprovals(id, signal) {
  const approvals = approvalList(signal);
  const trouble = troubleSpot();
  let latest = 0;
  watchApprovals(async ({ items, more, error }) => {
    const turn = ++latest;
    try {
      const own = more
        ? await list(["approvals"], { query: { sandbox: id }, signal })
        : { items: items.filter((it) => it.sandbox_id === id), more };
      if (turn !== latest) return;
      approvals.show({ ...own, error });
      trouble.show(error);
    } catch (error) {
      trouble.show(error);
    }
  }, signal);
  approvals.element.append(trouble.element);
  // Or a guest's request would push the log's buttons under the pointer.
  approvals.element.classList.add("fixed-height");
  return approvals.element;
}

/** @param {import("./page.js").View} view */
export function networkTab({ id, signal, watch, refresh }) {
  const path = ["sandboxes", id, "network"];
  const trouble = troubleSpot();
  const lists = h("div", { class: "stack" });
  const approvals = pendingApprovals(id, signal);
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

  /**
   * `deny` wins over `allow`, and so may `ask`. This adds nothing that would have no effect.
   * @param {string[]} entries
   */
  async function allow(entries) {
    /** @type {string[]} */
    let exceptions = [];
    await edit((policy) => {
      exceptions = entries.flatMap((entry) => {
        const [denied, asked] = [denials(policy, entry), asks(policy, entry)];
        const [denies, asksAbout] = [denied.entries.join(", "), asked.entries.join(", ")];
        if (denied.whole)
          throw new Error(`${entry} stays refused while the policy denies ${denies}.`);
        if (asked.whole)
          throw new Error(`${entry} needs approval while the policy asks about ${asksAbout}.`);
        return [
          ...denied.entries.map((it) => `${it} stays denied`),
          ...asked.entries.map((it) => `${it} still needs approval`),
        ];
      });
      return [...policy.allow, ...entries];
    });
    const but = exceptions.length > 0 ? `, but ${[...new Set(exceptions)].join(", ")}` : "";
    announce(`Allowed ${entries.join(", ")}${but}`);
  }

  /** @param {string} entry */
  const remove = (entry) => edit(({ allow }) => allow.filter((it) => it !== entry));

  /** @param {Row} decision */
  function remedy({ allow: entry, host, port }) {
    if (entry === null) return null;
    const verdict = verdicts.get(`${host}:${port}`) ?? decide(current, { host, port });
    verdicts.set(`${host}:${port}`, verdict);
    if (verdict.deniedBy) return h("span", { class: "faint" }, `now denied by ${verdict.deniedBy}`);
    if (verdict.askedBy) return h("span", { class: "faint" }, "now needs approval");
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
    update(lists, ...policyLists(network, remove), warning);
    approvals.hidden = !network.ask?.length && !network.requests?.some((it) => it.action === "ask");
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
    h("div", { class: "stack" }, approvals, log.element, trouble.element),
    h("section", { class: "card padded policy" }, h("h2", {}, "Policy"), lists, add, remark),
  );
}
