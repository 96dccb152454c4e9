// A request for commands or files wakes a paused sandbox. Looking at one must not.

import { get, isRefusal } from "../api/client.js";
import { delay } from "../api/poll.js";

const RETRY_MS = 500;
const ASLEEP = ["sandbox_paused", "sandbox_starting", "sandbox_failed", "interrupted"];

/**
 * Asks for metrics, which wake nothing and are never out of date as a listed state can be.
 * @param {string} id @param {AbortSignal} [signal]
 */
export function isAwake(id, signal) {
  return get(["sandboxes", id, "metrics"], { signal }).then(
    () => true,
    (error) => (isRefusal(error, ...ASLEEP) ? false : Promise.reject(error)),
  );
}

/** @param {string} id @param {AbortSignal} signal @param {() => void} onAsleep */
export async function untilAwake(id, signal, onAsleep) {
  while (!(await isAwake(id, signal))) {
    onAsleep();
    await delay(RETRY_MS, signal);
  }
}
