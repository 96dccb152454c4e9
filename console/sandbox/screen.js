// xterm.js, loaded on first use, in the console's colours and the size of its frame.

import { styleThroughObjectModel } from "./screen-styles.js";

const SCROLLBACK_LINES = 5000;

/** @param {string} path */
function vendored(path) {
  return import(new URL(`../vendor/${path}`, import.meta.url).href);
}

/** @param {HTMLElement} frame */
function themeOf(frame) {
  const { color, backgroundColor } = getComputedStyle(frame);
  return {
    foreground: color,
    background: backgroundColor,
    cursor: color,
    cursorAccent: backgroundColor,
    selectionBackground: "#8884",
  };
}

/**
 * @param {HTMLElement} frame @param {AbortSignal} signal Disposes of it.
 * @param {() => void} leave Moves the focus out, since Tab belongs to the shell.
 */
export async function openScreen(frame, signal, leave) {
  /** @type {[typeof import("@xterm/xterm"), typeof import("@xterm/addon-fit")]} */
  const [{ Terminal }, { FitAddon }] = await Promise.all([
    vendored("xterm/xterm.mjs"),
    vendored("addon-fit/addon-fit.mjs"),
  ]);
  // It measures its font when it opens, which it can do only while its tab is shown.
  await new Promise((shown) => {
    const observer = new ResizeObserver(() => frame.clientWidth && shown(observer.disconnect()));
    observer.observe(frame);
  });
  signal.throwIfAborted();
  styleThroughObjectModel();
  const screen = new Terminal({
    fontFamily: getComputedStyle(frame).fontFamily,
    fontSize: 13,
    lineHeight: 1.15,
    minimumContrastRatio: 4.5,
    scrollback: SCROLLBACK_LINES,
    // A link's text need not be its address, so a guest's links lead nowhere.
    linkHandler: { activate() {} },
  });
  const fit = new FitAddon();
  screen.loadAddon(fit);
  screen.open(frame);
  screen.attachCustomKeyEventHandler((event) => {
    if (event.key !== "F6") return true;
    event.preventDefault();
    leave();
    return false;
  });

  const adapt = () => {
    if (!frame.clientWidth) return;
    screen.options.theme = themeOf(frame);
    fit.fit();
  };
  const resizes = new ResizeObserver(adapt);
  resizes.observe(frame);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", adapt, { signal });
  signal.addEventListener("abort", () => {
    resizes.disconnect();
    screen.dispose();
  });
  adapt();
  screen.focus();
  return screen;
}
