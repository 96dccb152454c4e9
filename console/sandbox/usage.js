// What sandboxes use. The API gives only the present, so the history is what this page has seen.

import { get } from "../api/client.js";
import { h } from "../ui/dom.js";
import { bytes } from "../ui/format.js";
import { cause } from "../ui/notices.js";
import { gauge, PLOTTED_MS, plot } from "../ui/plot.js";

/** A browser opens six connections to a server, and stalled guests must not take them all. */
const AT_ONCE = 2;
const PATIENCE_MS = 5000;

/** @typedef {Metrics & { time: number, cpu?: number }} Sample `cpu` is a share of all its vCPUs. */

export class Usage {
  /** @type {Map<string, { samples: Sample[], error?: unknown }>} */
  #histories = new Map();
  #measuring = false;
  #signal;

  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.#signal = signal;
  }

  /** Takes a sample of each, and forgets all others. @param {Sandbox[]} sandboxes */
  async measure(sandboxes) {
    if (this.#measuring) return;
    this.#measuring = true;
    this.#histories = new Map(
      sandboxes.map(({ id }) => [id, this.#histories.get(id) ?? { samples: [] }]),
    );
    const queue = this.#histories.entries();
    const work = async () => {
      for (const [id, history] of queue) {
        try {
          history.samples = await this.#extend(id, history.samples);
          history.error = undefined;
        } catch (error) {
          history.error = error;
        }
      }
    };
    await Promise.all(Array.from({ length: AT_ONCE }, work));
    this.#measuring = false;
  }

  /** @param {string} id @param {Sample[]} samples */
  async #extend(id, samples) {
    const signal = AbortSignal.any([this.#signal, AbortSignal.timeout(PATIENCE_MS)]);
    /** @type {Metrics} */
    const metrics = await get(["sandboxes", id, "metrics"], { signal });
    const [time, last] = [Date.parse(metrics.measured_at), samples.at(-1)];
    // The count starts again at each launch.
    const cpu =
      last && metrics.cpu_seconds >= last.cpu_seconds && time > last.time
        ? (1000 * (metrics.cpu_seconds - last.cpu_seconds)) / (time - last.time) / metrics.vcpus
        : undefined;
    return [...samples.filter((it) => time - it.time <= PLOTTED_MS), { ...metrics, time, cpu }];
  }

  /**
   * @param {Sandbox} sandbox @param {(samples: Sample[], last: Sample) => (Node | string)[]} draw
   */
  #figure({ id, state }, draw) {
    const { samples = [], error } = (state === "running" && this.#histories.get(id)) || {};
    const last = samples.at(-1);
    if (error) return [h("span", { class: "faint", title: cause(error) }, "no answer")];
    return last ? draw(samples, last) : [h("span", { class: "faint" }, "–")];
  }

  /** @param {Sandbox} sandbox */
  cpu(sandbox) {
    return this.#figure(sandbox, (samples, { cpu }) => [
      plot(samples.flatMap(({ time, cpu }) => (cpu === undefined ? [] : { time, share: cpu }))),
      h("span", {}, cpu === undefined ? "–" : `${Math.round(100 * Math.min(cpu, 1))}%`),
    ]);
  }

  /** @param {Sandbox} sandbox */
  memory(sandbox) {
    return this.#figure(sandbox, (samples, last) => [
      plot(
        samples.map((it) => ({
          time: it.time,
          share: it.memory_used_bytes / it.memory_total_bytes,
        })),
      ),
      h("span", {}, bytes(last.memory_used_bytes)),
    ]);
  }

  /** @param {Sandbox} sandbox */
  disk(sandbox) {
    return this.#figure(sandbox, (_, last) => [
      gauge(last.disk_used_bytes / last.disk_total_bytes),
      h("span", {}, bytes(last.disk_used_bytes)),
    ]);
  }
}
