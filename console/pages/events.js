// Who or what made each change, newest first.

import { get, isFinal, list } from "../api/client.js";
import { follow } from "../api/follow.js";
import { button, field, form, input, select } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { clock, nameOf, oneLine, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { href } from "../ui/route.js";
import { table } from "../ui/table.js";

const PAGE_EVENTS = 100;
const FAMILIES =
  "sandbox checkpoint policy approval port template volume key secret webhook project node";

/** What ids are called, as far as this key may know. @param {AbortSignal} signal */
async function readNames(signal) {
  /** @param {string} kind @returns {Promise<(Key | Project)[]>} */
  const all = (kind) =>
    list([kind], { signal }).then(
      ({ items }) => items,
      (error) => (isFinal(error) ? [] : Promise.reject(error)),
    );
  return new Map(
    [...(await all("keys")), ...(await all("projects"))].map((it) => [it.id, nameOf(it)]),
  );
}

/** @param {Change} event */
function details({ data: { cause, sandbox_name, ...rest } }) {
  const word = (/** @type {unknown} */ it) => (typeof it === "string" ? it : JSON.stringify(it));
  const present = Object.entries(rest).filter(([, value]) => value !== null);
  const text = oneLine(present.map(([name, value]) => `${name}=${word(value)}`).join("  "));
  return h("span", { title: text }, text);
}

/** @param {Change} event */
function sandboxLink({ sandbox_id: id, data }) {
  return id && h("a", { href: href(["sandboxes", id]) }, `${data.sandbox_name ?? id}`);
}

/** @param {AbortSignal} signal */
export function eventsPage(signal) {
  const trouble = troubleSpot();
  const paging = h("div", { class: "tools" });
  /** @type {{ type?: string, sandbox?: string }} */
  let filter = {};
  /** @type {string | undefined} */
  let cursor;
  /** @type {Map<string, string> | undefined} */
  let names;

  const called = (/** @type {string | null} */ id) => id && (names?.get(id) ?? id);
  /** @param {Change} event */
  const actor = ({ key_id, data: { cause } }) => [
    called(key_id),
    key_id && Boolean(cause) && " ",
    typeof cause === "string" &&
      cause !== "request" &&
      h("span", { class: "badge" }, cause.replaceAll("_", " ")),
  ];
  const events = table(
    { label: "Events", empty: "No events.", key: (/** @type {Change} */ it) => it.id },
    [
      ["Time", (it) => clock(it.time), "faint"],
      ["Event", (it) => status(it.type, /failed|crashed|lost/.test(it.type) ? "bad" : "still")],
      ["Sandbox", sandboxLink, "name"],
      ["By", actor],
      ["Project", (it) => called(it.project_id), "faint"],
      ["Details", details, "rest faint mono"],
    ],
  );

  /** @param {string} [from] */
  function turnTo(from) {
    cursor = from;
    refresh();
  }

  const refresh = follow(
    signal,
    trouble,
    () => filter,
    async () => {
      names ??= await readNames(signal);
      const query = { ...filter, cursor, newest_first: "true", limit: PAGE_EVENTS };
      const { items, next_cursor } = await get(["events"], { query, signal });
      events.show({ items });
      fill(
        paging,
        cursor && button("Newest", () => turnTo()),
        next_cursor && button("Older", () => turnTo(next_cursor)),
      );
    },
  );

  /** @type {[string, string][]} */
  const families = FAMILIES.split(" ").map((name) => [`${name}.*`, name]);
  const search = form(
    { class: "inline" },
    (values) => {
      filter = { type: values.text("type"), sandbox: values.text("sandbox")?.trim() };
      turnTo();
    },
    field("About", select("type", [["", "anything"], ...families])),
    field("Sandbox", input({ name: "sandbox", placeholder: "name or id, also if deleted" })),
    h("button", {}, "Filter"),
  );
  return [pageHead("Events", search), trouble.element, events.element, paging];
}
