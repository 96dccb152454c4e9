// Small charts.

import { svg } from "./dom.js";

export const PLOTTED_MS = 2 * 60 * 1000;
/** Points that are further apart are not joined: nothing is known of the time between. */
const GAP_MS = 15_000;
const [WIDTH, HEIGHT] = [120, 30];
const BOX = {
  viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
  preserveAspectRatio: "none",
  "aria-hidden": "true",
};

/** The figures may be a guest's. @param {number} share */
function clamp(share) {
  return Math.min(1, Math.max(0, share || 0));
}

/**
 * Its scale is always 0 to 1, so that plots can be compared.
 * @param {{ time: number, share: number }[]} points Oldest first.
 */
export function plot(points) {
  const end = points.at(-1)?.time ?? 0;
  /** @type {string[][]} */
  const runs = [];
  points.forEach(({ time, share }, index) => {
    if (time - (points[index - 1]?.time ?? -Infinity) > GAP_MS) runs.push([]);
    const x = WIDTH * (1 - (end - time) / PLOTTED_MS);
    runs.at(-1)?.push(`${x.toFixed(1)} ${(HEIGHT - 1 - (HEIGHT - 2) * clamp(share)).toFixed(1)}`);
  });
  const shapes = runs.flatMap((run) => {
    const line = `M${run.join("L")}`;
    const area = `${line}V${HEIGHT}H${run[0]?.split(" ")[0]}Z`;
    return [svg("path", { class: "area", d: area }), svg("path", { class: "line", d: line })];
  });
  return svg("svg", { class: "plot", ...BOX }, ...shapes);
}

/** @param {number} share */
export function gauge(share) {
  const bar = svg("rect", { width: (WIDTH * clamp(share)).toFixed(1), height: HEIGHT });
  return svg("svg", { class: "gauge", ...BOX }, bar);
}

/**
 * Columns from the left, scaled to the tallest. Each tells its figure to a pointer.
 * @param {{ value: number, title: string }[]} columns
 */
export function bars(columns) {
  const [most, width] = [Math.max(...columns.map((it) => it.value)), WIDTH / columns.length];
  const shapes = columns.map(({ value, title }, index) => {
    const height = HEIGHT * clamp(value / most);
    const place = { x: (index + 0.1) * width, y: HEIGHT - height, width: 0.8 * width, height };
    return svg("rect", place, svg("title", {}, title));
  });
  return svg("svg", { class: "bars", ...BOX }, ...shapes);
}
