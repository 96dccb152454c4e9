// Runs cells in one Node process. repl_kernel.py describes the exchange.
const fs = require("fs");
const { Session } = require("inspector");
const { createRequire } = require("module");
const util = require("util");
const vm = require("vm");

const [cells, replies] = process.argv.slice(2).map(Number);
const session = new Session();
session.connect();
const post = util.promisify(session.post.bind(session));
globalThis.require = createRequire(`${process.cwd()}/`);

// What a callback of an earlier cell throws must not end the process.
process.on("uncaughtException", (error) => console.error(error));
let interrupt = () => {};
process.on("SIGINT", () => interrupt());

async function fetchValue({ objectId, value, unserializableValue }) {
  const functionDeclaration = "function (value) { globalThis[Symbol.for('cell')] = value; }";
  const { result: global } = await post("Runtime.evaluate", { expression: "globalThis" });
  const argument = { objectId, value, unserializableValue };
  await post("Runtime.callFunctionOn", {
    objectId: global.objectId,
    functionDeclaration,
    arguments: [argument],
  });
  return globalThis[Symbol.for("cell")];
}

async function run(expression) {
  // The inspector's REPL mode allows a top-level await, and declaring a name again.
  const start = () => post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" });
  const interrupted = new Promise((_, reject) => {
    interrupt = () => reject(new Error("the cell was interrupted"));
  });
  // Only this can break into a loop that never yields.
  const running = vm.runInNewContext("start()", { start }, { breakOnSigint: true });
  const { result, exceptionDetails } = await Promise.race([running, interrupted]);
  const value = await fetchValue(exceptionDetails?.exception ?? result);
  if (exceptionDetails) throw value;
  return value === undefined ? {} : { text: util.inspect(value) };
}

function failure(error) {
  const stack = String(error?.stack ?? error).split("\n");
  const own = stack.filter((line) => !/^\s+at .*(node:|repl\.js|evalmachine)/.test(line));
  return { error: [String(error?.name ?? "Error"), String(error?.message ?? error), own.join("\n")] };
}

async function serve() {
  let pending = "";
  for await (const chunk of fs.createReadStream(null, { fd: cells, encoding: "utf8" })) {
    pending += chunk;
    if (!pending.endsWith("\0")) continue;
    const reply = await run(pending.slice(0, -1)).catch(failure);
    [pending, interrupt] = ["", () => {}];
    await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    fs.writeFileSync(replies, `${JSON.stringify(reply)}\n`);
  }
  process.exit();
}

serve();
