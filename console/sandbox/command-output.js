// Follows a command's output to its end, across pauses, rollbacks and broken connections.

import { address, GENERATION, persist, send } from "../api/client.js";
import { bytes, ending } from "../ui/format.js";
import { untilAwake } from "./awake.js";

/** @typedef {ReturnType<typeof import("../ui/output.js").output>} Log */

/** A plain loop, which is many times faster than `Uint8Array.from`. @param {string} text */
function fromBase64(text) {
  const binary = atob(text);
  const decoded = new Uint8Array(binary.length);
  for (let index = 0; index < decoded.length; index++) decoded[index] = binary.charCodeAt(index);
  return decoded;
}

/** How far the output has been read. The decoders hold any character that a break cut in two. */
function beginning() {
  return { offset: 0, decoders: { stdout: new TextDecoder(), stderr: new TextDecoder() } };
}

/**
 * Lasts as long as one connection, and fails unless the command's exit ends it.
 * @param {URL} url @param {ReturnType<typeof beginning>} position @param {Log} log
 * @param {AbortSignal} signal @returns {Promise<Exit>}
 */
function read(url, position, log, signal) {
  const source = new EventSource(url);
  const ended = new AbortController();
  return new Promise((resolve, reject) => {
    for (const [name, decoder] of Object.entries(position.decoders)) {
      source.addEventListener(name, ({ data, lastEventId }) => {
        position.offset = Number(lastEventId);
        log.write(decoder.decode(fromBase64(JSON.parse(data).data), { stream: true }), name);
      });
    }
    source.addEventListener("gap", ({ data, lastEventId }) => {
      position.offset = Number(lastEventId);
      log.write(`${bytes(JSON.parse(data).bytes)} are no longer kept`, "remark");
    });
    source.addEventListener("exit", ({ data }) => resolve(JSON.parse(data)));
    source.addEventListener("interrupted", ({ data }) => {
      reject(new Error(`the sandbox was ${JSON.parse(data).reason.replace("_", " ")}`));
    });
    // The browser would reconnect by itself, but with a token that may have expired.
    source.addEventListener("error", () => reject(new Error("the connection broke")));
    signal.addEventListener("abort", () => reject(signal.reason), { signal: ended.signal });
  }).finally(() => {
    ended.abort();
    source.close();
  });
}

/**
 * @param {string} sandbox @param {string} command @param {Log} log @param {AbortSignal} signal
 * @param {import("../api/poll.js").Trouble} trouble Told why the output has stopped for now.
 */
export async function followOutput(sandbox, command, log, signal, trouble) {
  let position = beginning();
  /** @type {string | null} */
  let generation = null;

  async function attach() {
    await untilAwake(sandbox, signal, () => trouble.show("Waiting for the sandbox to run."));
    const path = ["sandboxes", sandbox, "commands", command, "attach"];
    const reply = await send("POST", path, { signal });
    if (generation !== null && generation !== reply.headers.get(GENERATION)) {
      log.write("The sandbox went back to an earlier state, whose output follows.", "remark");
      position = beginning();
    }
    generation = reply.headers.get(GENERATION);
    const { token } = await reply.json();
    trouble.show();
    // The API's own listener serves attach URLs too, so the page never needs another origin.
    const url = address(["attach", sandbox, command], { token, offset: position.offset });
    return read(url, position, log, signal);
  }

  log.write(ending(await persist(attach, signal, trouble)), "remark");
}
