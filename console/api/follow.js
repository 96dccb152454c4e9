// Keeping a view up to date by the server's events.

import { get, WAIT } from "./client.js";
import { poll } from "./poll.js";

/**
 * Runs `step` now, after each event that matches, and whenever a wait for one runs out. It asks by
 * long polls, and none while the tab is hidden: a browser has only six connections for all its tabs.
 * @param {AbortSignal} signal @param {import("./poll.js").Trouble} trouble
 * @param {() => { type?: string, sandbox?: string }} filter
 * @param {() => Promise<void>} step
 * @returns {() => void} Runs it again without waiting.
 */
export function follow(signal, trouble, filter, step) {
  /** @type {string | undefined} */
  let cursor;
  const markAndStep = async () => {
    // First, so that a change during the step is not missed.
    const query = { newest_first: "true", limit: 1 };
    cursor = (await get(["events"], { query, signal })).items[0]?.id;
    await step();
  };
  return poll(signal, trouble, markAndStep, (signal) =>
    get(["events"], { query: { ...filter(), cursor, limit: 1 }, headers: WAIT, signal }),
  );
}
