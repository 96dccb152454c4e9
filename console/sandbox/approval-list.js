// Pending approvals, with their buttons.
//
// A guest chooses when its requests come and go, and could use that to slide one under a click meant
// for another. So new rows go last, a row that has ended keeps its place while the pointer is over
// the list, and a row that has just appeared or moved ignores clicks.

import { refreshApprovals } from "../api/approvals.js";
import { call, get, isRefusal, LIST_ITEMS } from "../api/client.js";
import { rowButton } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { h, update } from "../ui/dom.js";
import { duration, oneLine, status } from "../ui/format.js";
import { announce } from "../ui/notices.js";
import { href } from "../ui/route.js";
import { approving } from "./policy.js";

const SETTLE_MS = 1000;
const TICK_MS = 250;
const EMPTY = "Nothing is waiting for approval.";

/** @param {Approval} approval */
function subjectOf({ method, host, port, path }) {
  return oneLine(`${method ?? "connection to"} ${host}:${port}${path ?? ""}`);
}

/** In full, and with the host set apart from a path that could imitate one. @param {Approval} approval */
function request({ method, host, port, path, query, websocket }) {
  return [
    h(
      "p",
      { class: "mono" },
      `${oneLine(method ?? "Connection to")} `,
      h("strong", {}, oneLine(`${host}:${port}`)),
    ),
    path !== null &&
      h(
        "p",
        { class: "mono" },
        oneLine(path),
        query !== null && h("span", { class: "faint" }, oneLine(`?${query}`)),
      ),
    method === null && h("p", { class: "faint" }, "Approving it lets through all that it carries."),
    websocket &&
      h("p", { class: "faint" }, "It opens a WebSocket, whose messages are not checked."),
  ];
}

/** What `always` would do to this policy, in sentences. @param {Policy} policy @param {Approval} approval */
function effects(policy, approval) {
  const { added, removed, rule } = approving(policy, approval);
  const { method, path, websocket } = approval;
  if (websocket && rule?.isCertain) return ["A rule holds this WebSocket, so approve it once."];
  const requests = `${method} at and below ${path} on ${rule?.host}`;
  const sentences = [
    added && `Allows all traffic to ${added}, unless another rule stops it.`,
    removed.length > 0 && `Takes ${removed.join(", ")} off the list of hosts that need approval.`,
    rule?.isCertain && `Allows ${requests}, with any query and body.`,
    rule && !rule.isCertain && `If a request rule asks about it too, also allows ${requests}.`,
  ].filter((it) => typeof it === "string");
  return sentences.length > 0 ? sentences : ["The policy no longer asks about this."];
}

/** @param {Approval} approval */
function row(approval) {
  const subject = subjectOf(approval);
  const sandbox = oneLine(approval.sandbox_name ?? approval.sandbox_id);
  const state = h("span");
  /** @type {string | undefined} */
  let ending;
  let movedAt = performance.now();
  const isInert = () => ending !== undefined || performance.now() - movedAt < SETTLE_MS;

  /** @param {"once" | "always" | "deny"} decision @param {string} done */
  async function decide(decision, done) {
    try {
      ending = (await call("POST", ["approvals", approval.id], { json: { decision } })).state;
      announce(`${done}: ${subject}`);
    } catch (error) {
      if (isRefusal(error, "approval_ended")) ending ??= "ended";
      throw error;
    } finally {
      draw();
      refreshApprovals();
    }
  }

  async function confirmAlways() {
    const policy = await get(["sandboxes", approval.sandbox_id, "network"]);
    const lead = `This releases ${subject}, and changes the policy of ${sandbox}.`;
    const fields = [lead, ...effects(policy, approval)].map((it) => h("p", {}, oneLine(it)));
    ask({ title: "Always allow?", verb: "Always allow", fields }, () =>
      decide("always", "Always allowed"),
    );
  }

  /** @param {string} label @param {() => unknown} action */
  const choice = (label, action) =>
    rowButton(label, subject, () => isInert() || action(), "leading");
  const buttons = [
    choice("Approve once", () => decide("once", "Approved once")),
    choice("Always…", confirmAlways),
    choice("Deny", () => decide("deny", "Denied")),
  ];
  const link = h("a", { href: href(["sandboxes", approval.sandbox_id, "network"]) }, sandbox);
  const element = h(
    "li",
    {},
    h("header", {}, link, state),
    ...request(approval),
    h("div", { class: "tools" }, ...buttons),
  );

  function draw() {
    const seconds = Math.max(0, Date.parse(approval.expires_at) - Date.now()) / 1000;
    update(state, ending ? status(ending) : status(`${duration(seconds)} left`, "busy"));
    // Unlike `disabled`, this lets a button keep the focus.
    for (const button of buttons) button.ariaDisabled = String(isInert());
  }

  return {
    element,
    draw,
    end() {
      ending ??= "ended";
    },
    unsettle() {
      movedAt = performance.now();
    },
  };
}

/** @param {AbortSignal} signal */
export function approvalList(signal) {
  const body = h("ul", { "aria-label": "Approvals" });
  const foot = h("p", { class: "foot" }, "Loading…");
  const element = h("div", { class: "card approvals" }, body, foot);
  /** @type {Map<string, ReturnType<typeof row>>} */
  const rows = new Map();
  /** @type {import("../api/approvals.js").Pending | undefined} */
  let pending;

  function draw() {
    if (!pending) return;
    const { items, more, error } = pending;
    const top = (/** @type {ReturnType<typeof row>} */ it) =>
      it.element.getBoundingClientRect().top;
    const before = new Map([...rows.values()].map((it) => [it, top(it)]));
    const listed = new Set(items.map(({ id }) => id));
    const isPointedAt = element.matches(":hover");
    for (const [id, it] of rows) {
      if (listed.has(id)) continue;
      it.end();
      if (isPointedAt || it.element.querySelector(":focus-visible")) continue;
      it.element.remove();
      rows.delete(id);
    }
    for (const approval of items) {
      if (rows.has(approval.id) || rows.size >= LIST_ITEMS) continue;
      const fresh = row(approval);
      rows.set(approval.id, fresh);
      body.append(fresh.element);
    }
    const isCut = more || items.some(({ id }) => !rows.has(id));
    const isEmpty = rows.size === 0 && error === undefined;
    update(foot, isCut ? `Only the first ${LIST_ITEMS} are listed.` : isEmpty && EMPTY);
    for (const [it, was] of before) if (Math.abs(top(it) - was) > 1) it.unsettle();
    for (const it of rows.values()) it.draw();
  }

  const timer = setInterval(() => document.hidden || draw(), TICK_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  return {
    element,
    /** @param {import("../api/approvals.js").Pending} latest */
    show(latest) {
      pending = latest;
      draw();
    },
  };
}
