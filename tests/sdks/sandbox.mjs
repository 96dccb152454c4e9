import assert from "node:assert/strict";
import { Sandbox } from "e2b";

const options = { memoryMB: Number(process.argv[2]), metadata: { "a&b": "c=d %20" } };
const sandbox = await Sandbox.create({ ...options, envs: { WHO: "world" } });
assert.equal((await sandbox.commands.run("echo hello $WHO")).stdout, "hello world\n");
await assert.rejects(sandbox.commands.run("exit 3"), { exitCode: 3 });

await sandbox.files.makeDir("watched");
let noticed;
const change = new Promise((resolve) => (noticed = resolve));
const watch = await sandbox.files.watchDir("watched", noticed);
await sandbox.files.write([{ path: 'watched/é "x".txt', data: "content" }]);
assert.equal((await change).name, 'é "x".txt');
await watch.stop();
const [entry] = await sandbox.files.list("watched");
assert.deepEqual([entry.size, entry.owner], [7, "user"]);
assert.equal(await (await fetch(await sandbox.downloadUrl(entry.path))).text(), "content");

let screen = "";
const onData = (data) => (screen += new TextDecoder().decode(data));
const terminal = await sandbox.pty.create({ cols: 91, rows: 24, onData });
await sandbox.pty.sendInput(terminal.pid, new TextEncoder().encode("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /24 91/);

const listed = await Sandbox.list({ query: { metadata: options.metadata } }).nextItems();
assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId]);
await sandbox.pause();
assert.equal(await sandbox.isRunning(), false);
await sandbox.connect();
assert.equal(await sandbox.files.read(entry.path), "content");
await sandbox.kill();
console.log("done");
