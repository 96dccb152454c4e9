// The viewer of one step: what it ran, printed, changed and sent, and the ways back to before it.

import { get } from "../api/client.js";
import { button } from "../ui/controls.js";
import { fill, h, update } from "../ui/dom.js";
import { duration, plain } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { readable } from "../ui/output.js";
import { askToFork } from "./checkpoint-actions.js";
import { loadPatch } from "./patch.js";
import { outsideList, stepOutcome } from "./step-words.js";

const STATE_GONE =
  "The state before this step is not kept: undo was off, or its checkpoint was thinned or deleted.";

/** @param {Step} step */
function took({ started_at, ended_at }) {
  if (!ended_at) return null;
  const seconds = (Date.parse(ended_at) - Date.parse(started_at)) / 1000;
  return `took ${seconds < 10 ? `${seconds.toFixed(1)} s` : duration(seconds)}`;
}

/** @param {Step} step */
function record(step) {
  const printed = { tabindex: 0, role: "region", "aria-label": "Output" };
  const sent = step.outside.length > 0 || step.outside_truncated;
  return [
    h("pre", { class: "summary" }, plain(step.summary)),
    step.output && h("h3", {}, "The end of its output"),
    step.output && h("pre", printed, readable(step.output)),
    sent && h("h3", {}, "Sent outside, which no undo takes back"),
    sent && outsideList(step, "Outside requests"),
  ];
}

/**
 * @param {string} sandbox @param {Step} chosen @param {AbortSignal} signal
 * @param {(n: number) => void} askToUndo
 */
export function stepViewer(sandbox, chosen, signal, askToUndo) {
  const { n } = chosen;
  const head = h("header");
  const actions = h("div", { class: "tools" });
  const details = h("div", { class: "stack" });
  const changes = h("div", { class: "stack" });
  let latest = chosen;
  /** The step's state when its patch was last asked for. @type {"running" | "ended" | undefined} */
  let patched;

  async function showPatch() {
    const asked = latest.ended_at ? "ended" : "running";
    patched = asked;
    fill(changes, h("p", { class: "faint" }, "Comparing the files before and after…"));
    const parts = await loadPatch(sandbox, n, signal).then(
      (patch) => [...patch, asked === "running" && button("Compare again", showPatch)],
      (error) => {
        const trouble = troubleSpot();
        trouble.show(error);
        return [trouble.element, button("Try again", showPatch)];
      },
    );
    if (patched === asked) fill(changes, ...parts);
  }

  /** @param {Step} step */
  function draw(step) {
    latest = step;
    const disabled = !step.can_undo;
    const before = { title: `the state before step ${n}`, from: { before: n } };
    update(
      head,
      h("h2", {}, `Step ${n}`, step.undone && ", undone"),
      h("span", { class: "tools" }, h("span", { class: "faint" }, took(step)), stepOutcome(step)),
    );
    update(
      actions,
      button("Undo to before this step", () => askToUndo(n), { class: "primary", disabled }),
      button("Fork from before this step", () => askToFork(sandbox, before), { disabled }),
      disabled && h("p", { class: "faint" }, STATE_GONE),
    );
    update(details, ...record(step));
    if (patched === "running" && step.ended_at) patched = undefined;
    if (patched) return;
    if (step.ended_at && !step.changed) {
      update(changes, h("p", { class: "faint" }, "It changed no file."));
    } else {
      const label = step.ended_at ? "Show the patch" : "Show the changes so far";
      update(changes, button(label, showPatch, { disabled }));
    }
  }

  draw(chosen);
  if (chosen.changed && chosen.ended_at && chosen.can_undo) showPatch();
  const body = h("div", { class: "step stack" }, actions, details, h("h3", {}, "Files"), changes);
  return {
    n,
    parts: [head, body],
    refresh: async () => draw(await get(["sandboxes", sandbox, "steps", `${n}`], { signal })),
  };
}
