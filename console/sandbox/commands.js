// A sandbox's commands, whoever started them, and the output of one.

import { call, list } from "../api/client.js";
import { poll } from "../api/poll.js";
import { button, form, input, rowButton } from "../ui/controls.js";
import { fill, h, update } from "../ui/dom.js";
import { clock, oneLine, outcome, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { output } from "../ui/output.js";
import { table } from "../ui/table.js";
import { isAwake } from "./awake.js";
import { commandLine } from "./command-line.js";
import { followOutput } from "./command-output.js";

/** @param {import("./page.js").View} view */
export function commandsTab({ id, signal }) {
  const path = ["sandboxes", id, "commands"];
  const trouble = troubleSpot();
  const asleep = h("p", { class: "reason" });
  const viewer = h(
    "div",
    { class: "viewer" },
    h("p", { class: "foot" }, "Choose a command to see its output."),
  );
  /** @type {{ id: string, leaving: AbortController } | undefined} */
  let shown;

  /** @param {string} command @param {string[]} cmd */
  function show(command, cmd) {
    shown?.leaving.abort();
    shown = { id: command, leaving: new AbortController() };
    const [log, broken] = [output("Output"), troubleSpot()];
    const watching = AbortSignal.any([signal, shown.leaving.signal]);
    followOutput(id, command, log, watching, broken).then(refresh, broken.show);
    const head = h("header", {}, h("h2", { class: "mono" }, commandLine(cmd)));
    fill(viewer, head, log.element, broken.element);
    refresh();
  }

  /** @param {Command} command */
  function opener({ id, cmd }) {
    return button(commandLine(cmd), () => show(id, cmd), {
      class: "link mono",
      "aria-current": id === shown?.id && "true",
    });
  }

  /** @param {Command} command */
  function killer({ id, cmd, exit }) {
    const kill = () =>
      call("POST", [...path, id, "signal"], { json: { signal: "KILL" } }).then(refresh);
    return !exit && rowButton("Kill", commandLine(cmd), kill);
  }

  const commands = table(
    { label: "Commands", empty: "No commands.", key: (/** @type {Command} */ it) => it.id },
    [
      ["Started", (it) => clock(it.started_at), "faint"],
      ["Command", opener, "rest"],
      ["User", (it) => oneLine(it.user), "name faint"],
      ["Outcome", (it) => (it.exit ? outcome(it.exit) : status("running"))],
      ["Actions", killer, "actions"],
    ],
  );

  /** @type {() => void} */
  const refresh = poll(signal, trouble, async () => {
    const awake = await isAwake(id, signal);
    update(
      asleep,
      !awake && "The sandbox is not running. Resume it, or run a command, to list its commands.",
    );
    const page = awake ? await list(path, { signal }) : { items: [] };
    commands.show({ ...page, items: page.items.reverse() });
  });

  const script = input({
    name: "script",
    class: "mono grow",
    required: true,
    "aria-label": "Command",
    placeholder: "A command for sh",
  });
  const run = form(
    { class: "inline" },
    async () => {
      const cmd = ["sh", "-c", script.value];
      const started = await call("POST", path, { json: { cmd } });
      if (script.value === cmd[2]) script.value = "";
      show(started.id, cmd);
    },
    script,
    h("button", { class: "primary" }, "Run"),
  );

  return h(
    "div",
    { class: "stack grow" },
    run,
    trouble.element,
    asleep,
    h("div", { class: "split" }, commands.element, viewer),
  );
}
