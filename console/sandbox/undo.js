// Undoing steps, saying what that did, and taking it back.

import { GENERATION, operate } from "../api/client.js";
import { button } from "../ui/controls.js";
import { ask } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { timeOfDay } from "../ui/format.js";
import { announce } from "../ui/notices.js";
import { outsideList } from "./step-words.js";

const LISTED_STEPS = 10;

/** @param {number[]} numbers Oldest first. */
function whatWasUndone(numbers) {
  if (numbers.length === 0) return "Went back, and no step was undone";
  if (numbers.length === 1) return `Undid step ${numbers[0]}`;
  if (numbers.length <= LISTED_STEPS) return `Undid steps ${numbers.join(", ")}`;
  return `Undid ${numbers.length} steps, from ${numbers[0]} to ${numbers.at(-1)}`;
}

/** @param {import("./page.js").View} view @param {() => void} then After a change. */
export function undoer({ id, watch }, then) {
  const element = h("section", { class: "card padded undo", "aria-label": "Last undo" });
  /** The one that the undo led to. Its report is true of no later one. */
  let generation = Infinity;

  /** @param {Sandbox} sandbox As the undo left it. */
  async function redo({ generation, kept_checkpoint_id: checkpoint }) {
    const options = { json: { checkpoint }, headers: { [GENERATION]: `${generation}` } };
    await operate("POST", ["sandboxes", id, "rollback"], options).finally(then);
    fill(element);
    announce("The undo is undone");
  }

  /** @param {Undone} result */
  function show(result) {
    const { sandbox, undone, outside, outside_truncated, memory_at } = result;
    const sent = outside.length > 0 || outside_truncated;
    generation = sandbox.generation;
    fill(
      element,
      h(
        "div",
        { class: "head" },
        h(
          "p",
          {},
          h("strong", {}, `${whatWasUndone(undone)}. `),
          `Memory and processes are as they were at ${timeOfDay(memory_at)}. `,
          sent ? "These left the sandbox, and stay done:" : "No write to the outside was seen.",
        ),
        h(
          "div",
          { class: "tools" },
          sandbox.kept_checkpoint_id && button("Undo the undo", () => redo(sandbox)),
          button("Dismiss", () => fill(element), { class: "quiet" }),
        ),
      ),
      sent && outsideList(result, "Not undone"),
    );
  }

  /** @param {number} before A step's number. */
  function askToUndo(before) {
    const fields = [
      h("p", {}, "Files return to how they were before it, so later steps are undone too."),
      h("p", {}, "Memory and processes return to the checkpoint that saved those files."),
      h("p", {}, "The present state is kept, so you can come back to it."),
    ];
    ask({ title: `Undo to before step ${before}?`, verb: "Undo", fields }, async () => {
      const undoing = operate("POST", ["sandboxes", id, "undo"], { json: { before } });
      const result = /** @type {Undone} */ (await undoing.finally(then));
      if (element.isConnected) show(result);
      else announce(whatWasUndone(result.undone));
    });
  }

  watch((sandbox) => sandbox.generation > generation && fill(element));
  return { element, askToUndo };
}
