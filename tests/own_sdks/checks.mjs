// Run by test_typescript.py, with the name of one check.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import {
  ApiError,
  Client,
  CommandFailed,
  hasCode,
  Sandbox,
  Unreachable,
} from "../../sdk/typescript/dist/index.js";

const SMALL = { memory_mib: 512 };
const all = async (items) => {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
};

const checks = {
  async contents(box) {
    await box.files.write("file", new Blob(["kept"]).stream());
    for (const wrong of [undefined, null, {}]) {
      await assert.rejects(box.files.write("file", wrong), TypeError);
    }
    await assert.rejects(box.files.write("file", createReadStream("missing")), { code: "ENOENT" });
    const stale = { if_sha256: "0".repeat(64) };
    await assert.rejects(box.files.write("file", "", stale), { code: "precondition_failed" });
    assert.equal(await box.files.readText("file"), "kept");
  },

  async commands(box) {
    let text = "";
    const split = String.raw`printf '\342\202'; sleep 0.3; printf '\254'; exit 3`;
    const result = await box.run(split, { onOutput: (chunk) => (text += chunk.text) });
    assert.deepEqual([text, result.stdout, result.exit_code], ["€", "€", 3]);
    assert.throws(() => result.check(), CommandFailed);
    assert.equal((await box.run(["echo", "$A;"])).stdout, "$A;\n");
    await assert.rejects(box.run("true", { timeout_s: NaN }), /timeout_s must be a finite number/);
    await assert.rejects(box.run("true", { keptBytes: NaN }), /keptBytes must be 0 or more/);
    assert.throws(() => new Client({ retry_s: NaN }), /retry_s must be 0 or more/);
    const large = await box.run("cat", { stdin: "x".repeat(5 << 20), keptBytes: 100 });
    assert.deepEqual([large.stdout.length, large.truncated], [100, true]);

    const stop = new AbortController();
    const running = box.run("echo ready; sleep 600", { signal: stop.signal, onOutput: () => stop.abort() });
    await assert.rejects(running, { name: "AbortError" });
    const killed = box.command((await box.commands()).at(-1).id);
    assert.equal((await killed.wait()).exit_code, 137);
  },

  async files_and_history(box) {
    const name = "a b/#?&=%41 é";
    await box.files.write(name, new Blob(["\ufeffone"]).stream(), { mode: 0o600 });
    const before = await box.checkpoint();
    const { step } = await box.run(["rm", name]);
    assert.deepEqual((await box.diff({ step })).removed, [`/home/user/${name}`]);
    await assert.rejects(box.files.read(name), (error) => hasCode(error, "file_not_found"));
    assert.equal(await box.files.at(before).readText(name), "\ufeffone");
    await box.undo();
    await box.files.extract("copy", box.files.archive("a b"));
    assert.equal((await box.files.list("copy"))[0].mode, 0o600);

    const output = (await box.start("echo one; sleep 600")).output();
    assert.equal((await output.next()).value.text, "one\n");
    await box.rollback(before);
    await assert.rejects(output.next(), { code: "interrupted" });
    const [fork] = await box.fork();
    await fork.files.write("new", "");
    await box.promote(fork);
    assert.equal((await box.files.stat("new")).size, 0);
  },

  async lost_replies(box) {
    assert.equal((await box.run("echo ran >>log; cat log")).stdout, "ran\n");
    assert.equal((await box.commands()).length, 1);
    assert.equal((await new Client().sandboxes()).length, 1);
    const read = { if_sha256: createHash("sha256").update("ran\n").digest("hex") };
    await assert.rejects(box.files.write("log", "new", read), Unreachable);
    assert.equal(await box.files.readText("log"), "new");
  },

  async client(box) {
    const client = new Client();
    await client.volumes.create("data", { size_mib: 64 });
    await client.volumes.files("data").write("in", "shared");
    assert.equal(Buffer.concat(await all(client.volumes.files("data").stream("in"))).toString(), "shared");
    await box.update({ metadata: { "a b": "c&d" } });
    assert.equal((await client.sandboxes({ metadata: { "a b": "c&d" } }))[0].id, box.id);
    assert.deepEqual((await box.network.set({ allow: ["a.example.com"] })).allow, ["a.example.com"]);
    assert.deepEqual(await all(box.network.log()), []);

    const events = [];
    await client.templates.build({ name: "app", dockerfile: "FROM base", onEvent: (it) => events.push(it) });
    assert.equal(events[0].kind, "step");
    assert.equal((await all(client.events({ sandbox: box.id })))[0].type, "sandbox.created");
    const { key } = await client.keys.create({ role: "viewer" });
    await assert.rejects(new Client({ key }).volumes.delete("data"), ApiError);
    assert.ok(!JSON.stringify(client).includes(process.env.WARREN_API_KEY));
  },
};

const box = await Sandbox.create(SMALL);
try {
  await checks[process.argv[2]](box);
} finally {
  await box.close();
}
