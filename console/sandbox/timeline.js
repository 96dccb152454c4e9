// A sandbox's steps, newest first, beside the one that is chosen. Nothing here wakes it.

import { get, list } from "../api/client.js";
import { poll } from "../api/poll.js";
import { button } from "../ui/controls.js";
import { fill, h, update } from "../ui/dom.js";
import { clock, oneLine } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { table } from "../ui/table.js";
import { askToFork, askToPromote } from "./checkpoint-actions.js";
import { scriptLine } from "./command-line.js";
import { stepViewer } from "./step.js";
import { stepMarks, stepOutcome } from "./step-words.js";
import { undoer } from "./undo.js";

const PAGE_STEPS = 100;

/**
 * A key that is limited to one sandbox may not list keys, and then ids have to do.
 * @param {AbortSignal} signal @returns {Promise<Map<string, string | null>>}
 */
async function keyNames(signal) {
  /** @type {{ items: { id: string, name: string | null }[] }} */
  const { items } = await list(["keys"], { signal }).catch(() => ({ items: [] }));
  return new Map(items.map(({ id, name }) => [id, name]));
}

/** @param {import("./page.js").View} view */
export function timelineTab(view) {
  const { id, signal } = view;
  const trouble = troubleSpot();
  const pager = h("div", { class: "tools" });
  const viewer = h(
    "section",
    { class: "viewer", "aria-label": "Step" },
    h("p", { class: "foot" }, "Choose a step to see what it did, or to undo it."),
  );
  const afterChange = () => {
    view.refresh();
    refresh();
  };
  const undo = undoer(view, afterChange);
  /** The cursor of each page that led here. None for the newest. @type {string[]} */
  const cursors = [];
  /** @type {{ items: Step[], next_cursor: string | null }} */
  let page = { items: [], next_cursor: null };
  /** @type {Map<string, string | null>} */
  let names = new Map();
  /** @type {ReturnType<typeof stepViewer> | undefined} */
  let chosen;
  let leaving = new AbortController();

  /** @param {number} n */
  function choose(n) {
    const step = page.items.find((it) => it.n === n);
    if (!step) return;
    if (chosen?.n !== n) {
      leaving.abort();
      leaving = new AbortController();
      chosen = stepViewer(id, step, AbortSignal.any([signal, leaving.signal]), undo.askToUndo);
      fill(viewer, ...chosen.parts);
      refresh();
    }
    // On a narrow screen it is below the list.
    viewer.scrollIntoView({ block: "nearest" });
  }

  /** @param {Step} step */
  function describe(step) {
    const { n, kind, key_id, started_at } = step;
    const summary = scriptLine(step.summary);
    const opener = button(summary, () => choose(n), {
      class: `link mono ${step.undone ? "undone" : ""}`,
      "aria-label": `Step ${n}: ${summary}`,
      "aria-current": n === chosen?.n && "true",
    });
    const who = key_id && ` · ${oneLine(names.get(key_id) ?? key_id)}`;
    const facts = h("span", {}, clock(started_at), ` · ${kind}`, who);
    return [opener, h("div", { class: "facts" }, facts, ...stepMarks(step, id))];
  }

  const steps = table(
    {
      label: "Steps",
      empty: "No steps yet. Each command, piece of code and file write will be listed here.",
      key: (/** @type {Step} */ it) => `${it.n}`,
    },
    [
      ["#", (it) => it.n, "faint ordinal"],
      ["Step", describe, "rest tall"],
      ["Outcome", stepOutcome],
    ],
  );

  /** @param {() => unknown} move */
  const turn = (move) => () => {
    move();
    refresh();
  };
  const newer = turn(() => cursors.pop());
  const older = turn(() => {
    if (page.next_cursor && page.next_cursor !== cursors.at(-1)) cursors.push(page.next_cursor);
  });

  /** @type {() => void} */
  const refresh = poll(signal, trouble, async () => {
    const query = { newest_first: "true", limit: PAGE_STEPS, cursor: cursors.at(-1) };
    page = await get(["sandboxes", id, "steps"], { query, signal });
    const unknown = page.items.flatMap(({ key_id }) =>
      key_id && !names.has(key_id) ? key_id : [],
    );
    if (unknown.length > 0) {
      // One that has been deleted is remembered too, so that it is asked for only once.
      const absent = new Map(unknown.map((key) => [key, null]));
      names = new Map([...names, ...absent, ...(await keyNames(signal))]);
    }
    steps.show(page);
    update(
      pager,
      cursors.length > 0 && button("Newer steps", newer),
      page.next_cursor && button("Older steps", older),
    );
    await chosen?.refresh();
  });

  const forks = h(
    "div",
    { class: "tools" },
    button("Fork now", () => askToFork(id)),
    button("Promote a fork", () => askToPromote(id, afterChange)),
  );
  const history = h(
    "div",
    { class: "stack history" },
    steps.element,
    h("div", { class: "head" }, forks, pager),
  );
  return h(
    "div",
    { class: "stack grow" },
    trouble.element,
    undo.element,
    h("div", { class: "split" }, history, viewer),
  );
}
