// What to call a checkpoint: its name, or else its step, or else its cause and time.

import { get, list } from "../api/client.js";
import { timeOfDay } from "../ui/format.js";
import { scriptLine } from "./command-line.js";

const SUMMARY_CHARACTERS = 60;

/** @type {Record<string, string>} */
const CAUSES = {
  step: "At a step",
  interval: "On schedule",
  pause: "At a pause",
  fork: "At a fork",
  rollback: "Before a rollback",
  promote: "Promoted from a fork",
  crash: "Disk after a crash",
};

/** @typedef {Checkpoint & { title: string }} Titled */

/** @param {Checkpoint} checkpoint @param {Step | undefined} step The one that left it. */
function titleOf({ name, automatic, cause, created_at }, step) {
  if (name) return name;
  if (!step || !automatic) return `${CAUSES[cause] ?? "Unnamed"}, ${timeOfDay(created_at)}`;
  const summary = scriptLine(step.summary);
  const cut = summary.length > SUMMARY_CHARACTERS ? "…" : "";
  return `After step ${step.n}: ${summary.slice(0, SUMMARY_CHARACTERS)}${cut}`;
}

/**
 * @param {string} sandbox @param {Checkpoint[]} checkpoints @param {AbortSignal} signal
 * @returns {Promise<(checkpoint: Checkpoint) => Titled>}
 */
export async function titler(sandbox, checkpoints, signal) {
  const options = { query: { newest_first: "true" }, signal };
  /** @type {{ items: Step[] }} */
  const { items } = checkpoints.some((it) => it.automatic)
    ? await list(["sandboxes", sandbox, "steps"], options)
    : { items: [] };
  const steps = new Map(items.map((step) => [step.checkpoint_id, step]));
  return (checkpoint) => ({ ...checkpoint, title: titleOf(checkpoint, steps.get(checkpoint.id)) });
}

/** @param {string} sandbox @param {string} id @param {AbortSignal} signal */
export async function fetchTitle(sandbox, id, signal) {
  const checkpoint = await get(["checkpoints", id], { signal });
  return (await titler(sandbox, [checkpoint], signal))(checkpoint).title;
}

/** A sandbox's `reason`, which after a rollback has only an id. @param {Sandbox} sandbox @param {AbortSignal} signal */
export async function explainReason({ id, reason }, signal) {
  const checkpoint = reason?.match(/^rolled back to checkpoint (\w+)$/)?.[1];
  if (!checkpoint) return reason ?? "";
  return fetchTitle(id, checkpoint, signal).then(
    (title) => `Rolled back to “${title}”`,
    // It has been deleted, or is the template's.
    () => "Rolled back to an earlier state",
  );
}
