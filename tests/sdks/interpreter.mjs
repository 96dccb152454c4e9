import assert from "node:assert/strict";
import { Sandbox } from "@e2b/code-interpreter";

const sandbox = await Sandbox.create();
await sandbox.runCode("x = 20");
assert.equal((await sandbox.runCode("x + 22")).text, "42");
assert.equal((await sandbox.runCode("1 / 0")).error.name, "ZeroDivisionError");
const contexts = await sandbox.listCodeContexts();
assert.deepEqual(contexts.map((context) => context.language), ["python"]);
await sandbox.kill();
console.log("done");
