// What the project has used, by the day or the hour.

import { get } from "../api/client.js";
import { delay, poll } from "../api/poll.js";
import { field, select } from "../ui/controls.js";
import { h, update } from "../ui/dom.js";
import { bytes } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { bars } from "../ui/plot.js";

const HOUR_MS = 3_600_000;
const REFRESH_MS = 60_000;
const SPANS = {
  daily: { stepMs: 24 * HOUR_MS, steps: 30, length: "YYYY-MM-DD".length },
  hourly: { stepMs: HOUR_MS, steps: 48, length: "YYYY-MM-DDThh:mm".length },
};

/** @param {number} seconds @param {string} unit */
function hours(seconds, unit) {
  return `${(seconds / 3600).toLocaleString([], { maximumSignificantDigits: 3 })} ${unit}`;
}

/** @type {[string, Exclude<keyof UsagePeriod, "from">, (value: number) => string][]} */
const CHARTS = [
  ["Running", "running_seconds", (it) => hours(it, "h")],
  ["CPU", "cpu_seconds", (it) => hours(it, "h")],
  ["Memory", "memory_mib_seconds", (it) => hours(it / 1024, "GiB·h")],
  ["Storage", "storage_mib_seconds", (it) => hours(it / 1024, "GiB·h")],
  ["Sent out", "egress_bytes", bytes],
];

/** @param {typeof CHARTS[number]} chart @param {{ label: string, used?: UsagePeriod }[]} periods */
function chart([title, part, spell], periods) {
  const columns = periods.map(({ label, used }) => {
    const value = used?.[part] ?? 0;
    return { value, title: `${label}: ${spell(value)}` };
  });
  const values = columns.map((it) => it.value);
  const total = values.reduce((sum, value) => sum + value);
  const foot = [periods[0]?.label, `peak ${spell(Math.max(...values))}`, periods.at(-1)?.label];
  return h(
    "section",
    { class: "card padded", "aria-label": title },
    h("header", {}, h("h2", {}, title), h("strong", {}, spell(total))),
    bars(columns),
    h("footer", { class: "faint" }, ...foot.map((text) => h("span", {}, text))),
  );
}

/** @param {AbortSignal} signal */
export function usagePage(signal) {
  const trouble = troubleSpot();
  const charts = h("div", { class: "charts" });
  const span = select("span", [
    ["daily", "30 days, in UTC"],
    ["hourly", "48 hours, in UTC"],
  ]);

  async function draw() {
    const hourly = span.value === "hourly";
    const { stepMs, steps, length } = SPANS[hourly ? "hourly" : "daily"];
    const first = (Math.floor(Date.now() / stepMs) - steps + 1) * stepMs;
    const query = { from: new Date(first).toISOString(), hourly: String(hourly) };
    /** @type {{ items: UsagePeriod[] }} */
    const { items } = await get(["usage", "periods"], { query, signal });
    const periods = Array.from({ length: steps }, (_, index) => {
      const start = new Date(first + index * stepMs);
      const used = items.find((it) => Date.parse(it.from) === start.getTime());
      return { label: start.toISOString().slice(0, length).replace("T", " "), used };
    });
    update(charts, ...CHARTS.map((it) => chart(it, periods)));
  }

  const refresh = poll(signal, trouble, draw, (signal) => delay(REFRESH_MS, signal));
  span.addEventListener("change", refresh);
  const choice = h("div", { class: "inline" }, field("Period", span));
  return [pageHead("Usage", choice), trouble.element, charts];
}
