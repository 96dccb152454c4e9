// Asking again and again.

export const PERIOD_MS = 2000;

/** @typedef {{ show: (error?: unknown) => void }} Trouble Shows an error, or with none clears it. */

/** For a step that shows its own errors. @type {Trouble} */
export const UNSEEN = { show() {} };

/**
 * Ends early when `signal` aborts.
 * @param {number} ms @param {AbortSignal} [signal] @returns {Promise<void>}
 */
export function delay(ms, signal) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, signal?.aborted ? 0 : ms);
    signal?.addEventListener("abort", end);
  });
}

/**
 * Runs `step` each period while the tab is in view, never twice at once, until `signal` aborts.
 * @param {AbortSignal} signal
 * @param {Trouble} trouble Told how each step went.
 * @param {() => Promise<void>} step
 * @param {(signal: AbortSignal) => Promise<unknown>} [rest] In place of the period, after a step
 * that went well.
 * @returns {() => void} Runs it again without waiting.
 */
export function poll(signal, trouble, step, rest) {
  let hurry = new AbortController();
  const refresh = () => hurry.abort();
  document.addEventListener("visibilitychange", refresh, { signal });
  (async () => {
    while (!signal.aborted) {
      hurry = new AbortController();
      const cut = AbortSignal.any([signal, hurry.signal]);
      try {
        if (!document.hidden) await step().then(() => trouble.show());
      } catch (error) {
        trouble.show(error);
        await delay(PERIOD_MS, cut);
        continue;
      }
      const period = () => delay(PERIOD_MS, cut);
      // If the rest failed, the next step will say why.
      await (rest && !document.hidden ? rest(cut).catch(period) : period());
    }
  })();
  return refresh;
}
