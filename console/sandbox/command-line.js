// Commands, as a person would type them.

import { oneLine } from "../ui/format.js";

/** What the terminal runs. Not every template has bash. */
export const LOGIN_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];

/** How MCP's `run_command` starts the script that follows. */
const IN_A_SHELL = [
  "sh",
  "-c",
  'command -v bash >/dev/null && exec bash -c -- "$1"; exec sh -c -- "$1"',
  "sh",
];

/** @param {string} script Or a step's summary. */
export function scriptLine(script) {
  return script === LOGIN_SHELL.at(-1) ? "Terminal" : oneLine(script);
}

/** @param {string[]} cmd */
export function commandLine(cmd) {
  const isScript = [["sh", "-c"], IN_A_SHELL].some(
    (start) => JSON.stringify(start) === JSON.stringify(cmd.slice(0, -1)),
  );
  const quote = (/** @type {string} */ word) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : JSON.stringify(word);
  return scriptLine(isScript ? (cmd.at(-1) ?? "") : cmd.map(quote).join(" "));
}
