// Draws a tree down the side of a table, newest first. Each branch keeps to a lane.

import { svg } from "../ui/dom.js";

/** The height of a row, as in data.css. */
const ROW = 36;
/** On a narrow screen a row is taller. Lanes run on this far, and the row clips them. */
const TAIL = 400;
const LANE = 20;
const COLOURS = 5;

/**
 * @typedef {object} Slice What crosses one row.
 * @property {number} lane Of the row's own node.
 * @property {number[]} passing Lanes that only pass it.
 * @property {number[]} arriving Lanes that end at it, from its children above.
 * @property {number | undefined} leaving The lane that leads on to its parent below.
 */

/**
 * The first node's ancestors get lane 0.
 * @template {{ id: string, parent: string | undefined }} T
 * @param {T[]} nodes Children before their parents.
 * @returns {(T & { slice: Slice })[]}
 */
export function layOut(nodes) {
  /** The node that each lane leads to. @type {(string | undefined)[]} */
  const lanes = [];
  /** @param {(awaited: string | undefined) => boolean} test */
  const lanesWhere = (test) => lanes.flatMap((awaited, lane) => (test(awaited) ? lane : []));
  return nodes.map((node) => {
    const arriving = lanesWhere((awaited) => awaited === node.id);
    const passing = lanesWhere((awaited) => awaited !== undefined && awaited !== node.id);
    const lane = arriving[0] ?? lanesWhere((awaited) => awaited === undefined)[0] ?? lanes.length;
    for (const ended of arriving) lanes[ended] = undefined;
    // Siblings share a lane, or a hundred tries from one checkpoint would take a hundred.
    const leaving =
      node.parent === undefined
        ? undefined
        : Math.min(lane, ...lanesWhere((it) => it === node.parent));
    if (leaving !== undefined) lanes[leaving] = node.parent;
    return { ...node, slice: { lane, passing, arriving, leaving } };
  });
}

/** @param {Slice} slice @param {string} kind The style of its node. */
export function drawSlice({ lane, passing, arriving, leaving }, kind) {
  const x = (/** @type {number} */ lane) => LANE * (lane + 0.5);
  const colour = (/** @type {number} */ lane) => `lane-${lane && 1 + ((lane - 1) % (COLOURS - 1))}`;
  /** @type {(from: number, top: number, to: number, bottom: number) => SVGElement} */
  const edge = (from, top, to, bottom) => {
    const middle = (top + bottom) / 2;
    const d = `M${x(from)} ${top}C${x(from)} ${middle} ${x(to)} ${middle} ${x(to)} ${bottom}`;
    return svg("path", { class: colour(Math.max(from, to)), d });
  };
  const tail = (/** @type {number} */ lane) =>
    svg("path", { class: `${colour(lane)} tail`, d: `M${x(lane)} ${ROW}V${TAIL}` });
  const width = LANE * (1 + Math.max(lane, ...passing, ...arriving));
  return svg(
    "svg",
    { width, height: ROW, "aria-hidden": "true" },
    // An edge that changes lane runs on into the next row, for a gentler curve.
    leaving !== undefined && edge(lane, ROW / 2, leaving, leaving === lane ? ROW : 1.5 * ROW),
    ...passing.map((other) => edge(other, 0, other, ROW)),
    ...passing.map(tail),
    leaving === lane && tail(lane),
    ...arriving.map((other) => edge(other, 0, lane, ROW / 2)),
    svg("circle", {
      class: `${colour(lane)} ${kind}`,
      cx: x(lane),
      cy: ROW / 2,
      r: kind === "automatic" ? 3.5 : 5,
    }),
  );
}
