// A sandbox's commands, whoever started them, and the output of one.

import { address, call, list } from "../api/client.js";
import { poll } from "../api/poll.js";
import { button, form, input, rowButton } from "../ui/controls.js";
import { fill, h, update } from "../ui/dom.js";
import { bytes, clock, ending, oneLine, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { output } from "../ui/output.js";
import { table } from "../ui/table.js";
import { isAwake } from "./awake.js";

/** How MCP's `run_command` starts the script that follows. */
const IN_A_SHELL = [
  "sh",
  "-c",
  'command -v bash >/dev/null && exec bash -c -- "$1"; exec sh -c -- "$1"',
  "sh",
];

/** @param {string[]} cmd */
function commandLine(cmd) {
  const isScript = [["sh", "-c"], IN_A_SHELL].some(
    (start) => JSON.stringify(start) === JSON.stringify(cmd.slice(0, -1)),
  );
  const quote = (/** @type {string} */ word) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : JSON.stringify(word);
  return oneLine(isScript ? (cmd.at(-1) ?? "") : cmd.map(quote).join(" "));
}

/** @param {Exit | null} exit */
function outcome(exit) {
  return exit ? status(ending(exit), exit.exit_code === 0 ? "still" : "bad") : status("running");
}

/** A plain loop, which is many times faster than `Uint8Array.from`. @param {string} text */
function fromBase64(text) {
  const binary = atob(text);
  const decoded = new Uint8Array(binary.length);
  for (let index = 0; index < decoded.length; index++) decoded[index] = binary.charCodeAt(index);
  return decoded;
}

/**
 * The API's own listener serves attach URLs too, so the page never needs another origin.
 * @param {string} sandbox @param {string} command @param {string} token
 * @param {ReturnType<typeof output>} log @param {() => void} onEnd
 */
function stream(sandbox, command, token, log, onEnd) {
  const source = new EventSource(address(["attach", sandbox, command], { token }));
  /** @param {string} remark */
  const end = (remark) => {
    source.close();
    log.write(remark, "remark");
    onEnd();
  };
  for (const name of ["stdout", "stderr"]) {
    const decoder = new TextDecoder();
    source.addEventListener(name, ({ data }) => {
      log.write(decoder.decode(fromBase64(JSON.parse(data).data), { stream: true }), name);
    });
  }
  source.addEventListener("gap", ({ data }) => {
    log.write(`${bytes(JSON.parse(data).bytes)} are no longer kept`, "remark");
  });
  source.addEventListener("exit", ({ data }) => end(ending(JSON.parse(data))));
  source.addEventListener("interrupted", ({ data }) => {
    end(`interrupted: ${JSON.parse(data).reason.replace("_", " ")}`);
  });
  // The browser resumes a broken stream by itself, for as long as the token is good.
  source.addEventListener("error", () => {
    if (source.readyState === EventSource.CLOSED)
      end("the stream broke off; choose the command again");
  });
  return source;
}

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
  /** @type {{ id: string, source: EventSource } | undefined} */
  let shown;
  signal.addEventListener("abort", () => shown?.source.close());

  /** @param {string} command @param {string[]} cmd @param {string} token */
  function show(command, cmd, token) {
    if (signal.aborted) return;
    shown?.source.close();
    const log = output("Output");
    shown = { id: command, source: stream(id, command, token, log, refresh) };
    fill(viewer, h("header", {}, h("h2", { class: "mono" }, commandLine(cmd))), log.element);
    refresh();
  }

  /** @param {Command} command */
  function opener({ id, cmd }) {
    const open = async () => show(id, cmd, (await call("POST", [...path, id, "attach"])).token);
    return button(commandLine(cmd), open, {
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
      ["Outcome", (it) => outcome(it.exit)],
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
      show(started.id, cmd, started.attach.token);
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
