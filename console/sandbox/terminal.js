// The terminal's tab, which keeps a shell connected whenever the sandbox runs.

import { delay, PERIOD_MS } from "../api/poll.js";
import { button } from "../ui/controls.js";
import { fill, h, update } from "../ui/dom.js";
import { ending, status } from "../ui/format.js";
import { cause, troubleSpot } from "../ui/notices.js";
import { untilAwake } from "./awake.js";
import { openScreen } from "./screen.js";
import { Shell } from "./shell.js";

/** @param {import("./page.js").View} view */
export function terminalTab({ id, signal, focusMenu }) {
  const trouble = troubleSpot();
  const state = h("span", { class: "tools", role: "status" });
  const frame = h("div", { class: "screen" });
  const hint = h("span", { class: "faint" }, h("kbd", {}, "F6"), " leaves the terminal");

  async function run() {
    const screen = await openScreen(frame, signal, focusMenu);
    const shell = new Shell(id, screen);
    signal.addEventListener("abort", () => shell.hangUp());
    addEventListener("pagehide", () => shell.hangUp(), { signal });
    while (!signal.aborted) {
      try {
        update(state, status("connecting", "busy"));
        await untilAwake(id, signal, () => update(state, status("waiting for the sandbox to run")));
        const exit = await shell.connect(signal, () => fill(state, status("connected", "good")));
        if (exit) {
          await new Promise((again) => {
            const restart = button("New shell", () => again(null));
            fill(state, status(ending(exit)), restart);
            if (frame.matches(":focus-within")) restart.focus();
          });
          fill(state);
          screen.focus();
        }
      } catch (error) {
        fill(state, status(cause(error), "bad"));
        await delay(PERIOD_MS, signal);
      }
    }
  }

  run().catch(trouble.show);
  return h(
    "section",
    { class: "viewer grow", "aria-label": "Terminal" },
    h("header", {}, state, hint),
    trouble.element,
    frame,
  );
}
