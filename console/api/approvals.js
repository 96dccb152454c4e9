// The project's pending approvals. The navigation and the pages share one long poll, since a
// browser has only six connections.

import { list } from "./client.js";
import { follow } from "./follow.js";

/** @typedef {{ items: Approval[], more: boolean, error?: unknown }} Pending */

const changes = new EventTarget();
/** @type {Pending | undefined} */
let pending;
/** @type {(() => void) | undefined} */
let refresh;

function start() {
  const forever = new AbortController().signal;
  /** @type {Pending} */
  let latest = { items: [], more: false };
  /** @param {unknown} [error] */
  const show = (error) => {
    pending = { ...latest, error };
    changes.dispatchEvent(new Event("change"));
  };
  return follow(
    forever,
    { show },
    () => ({ type: "approval.*" }),
    async () => {
      latest = await list(["approvals"]);
    },
  );
}

/**
 * Calls `listener` as soon as they are known, and each time that they are read again.
 * @param {(pending: Pending) => void} listener @param {AbortSignal} [signal]
 */
export function watchApprovals(listener, signal) {
  const tell = () => pending && listener(pending);
  changes.addEventListener("change", tell, { signal });
  refresh ??= start();
  tell();
}

export function refreshApprovals() {
  refresh?.();
}
