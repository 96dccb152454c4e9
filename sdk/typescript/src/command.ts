import { Buffer } from "node:buffer";
import { ApiError, CommandFailed, Unreachable } from "./errors.js";
import { blocksOf, limit, Patience, route, sleep, type Transport } from "./transport.js";
import type { Api } from "./types.js";

const INPUT_BYTES = 1 << 20;
/** Of each stream. A guest may write without end. */
const KEPT_BYTES = 64 << 20;
const QUOTED_CHARACTERS = 2000;

/** A piece of output. */
export interface Chunk {
  stream: "stdout" | "stderr";
  data: Uint8Array;
  /** As UTF-8. A character that is split between two chunks comes with the second. */
  text: string;
  /** Give it to `Command.output` to go on after this chunk. */
  offset: number;
}

export interface WaitOptions {
  onOutput?: (chunk: Chunk) => void;
  /** How much of each stream's start to keep; 64 MiB by default. */
  keptBytes?: number;
  signal?: AbortSignal;
}

export class Result {
  /** As a shell gives it: 127 for a missing program, and 128 + N for signal N. */
  readonly exit_code: number;
  readonly timed_out: boolean;
  readonly out_of_memory: boolean;

  constructor(
    exit: Api["Exit"],
    readonly stdout: string,
    readonly stderr: string,
    /** Whether some output is missing. */
    readonly truncated: boolean,
    /** The step that the command was, for `undo` and `diff`. */
    readonly step?: number,
    /** In the first result after a crash: what the sandbox has lost. */
    readonly notice?: string | null,
  ) {
    this.exit_code = exit.exit_code;
    this.timed_out = exit.timed_out;
    this.out_of_memory = exit.out_of_memory;
  }

  get ok(): boolean {
    return this.exit_code === 0;
  }

  /** Throws `CommandFailed` unless the command succeeded. */
  check(): this {
    if (this.ok) return this;
    const how = this.timed_out ? "timed out" : `exited with ${this.exit_code}`;
    const said = (this.stderr || this.stdout).slice(-QUOTED_CHARACTERS).trim();
    const message = `the command ${how}${said && `: ${said}`}`;
    throw new CommandFailed(message, this.exit_code, this.stdout, this.stderr);
  }
}

type Event = { offset: number } & (
  | { name: "stdout" | "stderr"; data: Api["Output"] }
  | { name: "gap"; data: Api["Gap"] }
  | { name: "exit"; data: Api["Exit"] }
  | { name: "interrupted"; data: Api["Interrupted"] }
  | { name: undefined }
);

/** A command that has been started. It runs whether or not anyone reads its output. */
export class Command {
  /** Set once `output` has come to its end. */
  exit?: Api["Exit"];
  /** Output that the guest no longer had when it was asked for. */
  missedBytes = 0;
  readonly #transport: Transport;
  readonly #sandbox: string;
  readonly #path: string;
  readonly #notice?: string | null;
  #attach?: Api["Attach"];

  constructor(
    transport: Transport,
    sandbox: string,
    readonly id: string,
    started?: Api["StartedCommand"],
    readonly step?: number,
  ) {
    this.#transport = transport;
    this.#sandbox = sandbox;
    this.#path = sandbox + route("commands", id);
    this.#attach = started?.attach;
    this.#notice = started?.notice;
  }

  info(): Promise<Api["Command"]> {
    return this.#transport.call("GET", this.#path);
  }

  /** Writes to its input, which `open_stdin` or `pty` must have kept open. */
  async send(input: string | Uint8Array = "", { close = false } = {}): Promise<void> {
    const bytes = Buffer.from(input);
    for (let start = 0; start < (bytes.length || 1); start += INPUT_BYTES) {
      const end = start + INPUT_BYTES;
      const json = {
        data: bytes.toString("base64", start, end),
        close: close && end >= bytes.length,
      };
      await this.#transport.call("POST", `${this.#path}/stdin`, { json });
    }
  }

  kill(signal: Api["Signal"] = "KILL"): Promise<void> {
    return this.#transport.call("POST", `${this.#path}/signal`, { json: { signal } });
  }

  resize(cols: number, rows: number): Promise<void> {
    return this.#transport.call("POST", `${this.#path}/resize`, { json: { cols, rows } });
  }

  /** Gathers its output. */
  async wait({ onOutput, keptBytes = KEPT_BYTES, signal }: WaitOptions = {}): Promise<Result> {
    limit("keptBytes", keptBytes);
    const kept = { stdout: [] as Uint8Array[], stderr: [] as Uint8Array[] };
    const room = { stdout: keptBytes, stderr: keptBytes };
    for await (const chunk of this.output({ signal })) {
      const { stream, data } = chunk;
      if (room[stream] > 0) kept[stream].push(data.subarray(0, room[stream]));
      room[stream] -= data.length;
      onOutput?.(chunk);
    }
    const text = (blocks: Uint8Array[]) => Buffer.concat(blocks).toString();
    const truncated = room.stdout < 0 || room.stderr < 0 || this.missedBytes > 0;
    const exit = this.exit as Api["Exit"];
    return new Result(
      exit,
      text(kept.stdout),
      text(kept.stderr),
      truncated,
      this.step,
      this.#notice,
    );
  }

  /** Its output, as it comes. It goes on after a broken connection or a server's restart. */
  async *output(from: { offset?: number; signal?: AbortSignal } = {}): AsyncGenerator<Chunk> {
    let { offset = 0, signal } = from;
    const decoder = () => new TextDecoder("utf-8", { ignoreBOM: true });
    const decoders = { stdout: decoder(), stderr: decoder() };
    const patience = new Patience(this.#transport.retryS);
    for (;;) {
      try {
        for await (const event of this.#events(offset, signal)) {
          patience.reset();
          offset = event.offset;
          if (event.name === "stdout" || event.name === "stderr") {
            const data = Buffer.from(event.data.data, "base64");
            const text = decoders[event.name].decode(data, { stream: true });
            yield { stream: event.name, data, text, offset };
          } else if (event.name === "gap") {
            this.missedBytes += event.data.bytes;
          } else if (event.name === "exit") {
            this.exit = event.data;
            return;
          } else if (event.name === "interrupted") {
            await this.#wake(event.data.reason);
          }
        }
        throw new Unreachable("the command's output broke off");
      } catch (error) {
        await patience.after(error);
      }
    }
  }

  /** One connection's events, each with the offset that follows it. A heartbeat has no name. */
  async *#events(offset: number, signal?: AbortSignal): AsyncGenerator<Event> {
    // A token lasts only minutes, so each is used once.
    const attach: Api["Attach"] =
      this.#attach ?? (await this.#transport.call("POST", `${this.#path}/attach`, { signal }));
    this.#attach = undefined;
    const headers = { Authorization: `Bearer ${attach.token}`, "Last-Event-ID": String(offset) };
    const response = await this.#transport.open(attach.url, { headers, signal });
    const decoder = new TextDecoder();
    let unfinished = "";
    for await (const block of blocksOf(response, signal)) {
      const texts = (unfinished + decoder.decode(block, { stream: true })).split("\n\n");
      unfinished = texts.pop() ?? "";
      for (const text of texts) {
        const field = (name: string) => text.match(new RegExp(`^${name}: ?(.*)`, "m"))?.[1];
        offset = Number(field("id") ?? offset);
        yield { name: field("event"), data: JSON.parse(field("data") ?? "{}"), offset } as Event;
      }
    }
  }

  /** Resumes a sandbox that the host paused to make room. Anything else ends the output. */
  async #wake(reason: Api["Interruption"]): Promise<void> {
    while (reason === "paused") {
      const sandbox: Api["Sandbox"] = await this.#transport.call("GET", this.#sandbox);
      if (sandbox.state === "pausing") {
        await sleep(100);
      } else if (sandbox.state !== "paused") {
        return;
      } else if (sandbox.reason && sandbox.auto_resume && !sandbox.timeout_s) {
        return this.#transport.operate("POST", `${this.#sandbox}/resume`, {
          json: { queue_s: 600 },
        });
      } else {
        break;
      }
    }
    const detail = `the sandbox was ${reason.replace("_", " ")} before the command ended`;
    throw new ApiError({ code: "interrupted", detail, retryable: true, status: 409 });
  }
}
