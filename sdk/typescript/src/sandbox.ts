import { Command, type Result, type WaitOptions } from "./command.js";
import { hasCode, ignoring, Unreachable } from "./errors.js";
import { Files } from "./files.js";
import { network, ports } from "./network.js";
import { limit, route, Transport } from "./transport.js";
import type { Api } from "./types.js";

/** More input than this is sent in pieces, beside the reading of the output. */
const INLINE_INPUT = 64 << 10;

export type CommandOptions = Pick<Api["StartCommand"], "cwd" | "env" | "user" | "timeout_s">;

/** What to compare: one `step`, or a state with a later one. By default that is the present. */
export type Comparison = {
  step?: number;
  /** The state before this step. */
  before?: number;
  /** A checkpoint. */
  from?: string;
  to?: string;
  path?: string;
  exclude?: string[];
};

/** A `Client`. Without one, the environment names the server. */
type Through = { client?: { transport: Transport } };

/**
 * `await using`, or `close`, deletes it, with the forks and the unnamed checkpoints that were made
 * through this object. `keep` spares a sandbox, and a name spares a checkpoint.
 */
export class Sandbox implements AsyncDisposable {
  readonly files: Files;
  readonly network: ReturnType<typeof network>;
  readonly ports: ReturnType<typeof ports>;
  readonly #transport: Transport;
  readonly #path: string;
  readonly #forks = new Set<Sandbox>();
  readonly #unnamedCheckpoints: string[] = [];
  #parent?: Sandbox;
  #isKept = false;

  constructor(
    transport: Transport,
    readonly id: string,
  ) {
    this.#transport = transport;
    this.#path = route("sandboxes", id);
    this.files = new Files(transport, this.#path);
    this.network = network(transport, this.#path);
    this.ports = ports(transport, this.#path);
  }

  /** Returns once it is running. It has no network but what `network` allows. */
  static async create({ client, ...json }: Api["CreateSandbox"] & Through = {}): Promise<Sandbox> {
    const transport = client?.transport ?? new Transport();
    const { id } = await transport.operate<Api["Sandbox"]>("POST", route("sandboxes"), { json });
    return new Sandbox(transport, id);
  }

  /** One that exists. Closing does not delete it. */
  static async get(idOrName: string, { client }: Through = {}): Promise<Sandbox> {
    const transport = client?.transport ?? new Transport();
    const { id } = await transport.call<Api["Sandbox"]>("GET", route("sandboxes", idOrName));
    return new Sandbox(transport, id).keep();
  }

  /** Lets it outlast its closing, and its parent's. */
  keep(): this {
    this.#isKept = true;
    return this;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async close(): Promise<void> {
    await this.#cleanUp();
  }

  /** Returns whether any sandbox was kept. */
  async #cleanUp(): Promise<boolean> {
    const forks = [...this.#forks].map((fork) => fork.#cleanUp());
    // One failure must not spare the others.
    await Promise.allSettled(forks);
    if (!this.#isKept) await this.delete();
    const kept = await Promise.all(forks);
    if (this.#isKept || kept.includes(true)) return true;
    for (const checkpoint of this.#unnamedCheckpoints) {
      const deleting = this.#transport.call("DELETE", route("checkpoints", checkpoint));
      await deleting.catch(ignoring("checkpoint_not_found", "in_use"));
    }
    return false;
  }

  /** `purge` deletes its explicit checkpoints too. It may have been deleted already. */
  async delete(query: { purge?: boolean } = {}): Promise<void> {
    await this.#transport
      .operate("DELETE", this.#path, { query })
      .catch(ignoring("sandbox_not_found"));
    if (this.#parent && !this.#forks.size && !this.#unnamedCheckpoints.length) {
      this.#parent.#forks.delete(this);
    }
  }

  info(): Promise<Api["Sandbox"]> {
    return this.#transport.call("GET", this.#path);
  }

  update(json: Api["Options"]): Promise<Api["Sandbox"]> {
    return this.#transport.call("PATCH", this.#path, { json });
  }

  metrics(): Promise<Api["SandboxMetrics"]> {
    return this.#transport.call("GET", `${this.#path}/metrics`);
  }

  /** Runs a line of `sh`, or a list that no shell reads. Aborting it kills it. */
  async run(
    command: string | string[],
    options: CommandOptions & WaitOptions & { stdin?: string | Uint8Array } = {},
  ): Promise<Result> {
    const { stdin, onOutput, keptBytes, signal, ...rest } = options;
    signal?.throwIfAborted();
    limit("keptBytes", keptBytes ?? 0);
    const isInline =
      stdin === undefined || (typeof stdin === "string" && stdin.length <= INLINE_INPUT);
    const input = isInline ? { stdin } : { open_stdin: true };
    const running = await this.start(command, { ...rest, ...input, lossless: true });
    try {
      // A command need not read all its input.
      const feeding =
        isInline || running.send(stdin, { close: true }).catch(ignoring("command_conflict"));
      return (await Promise.all([running.wait({ onOutput, keptBytes, signal }), feeding]))[0];
    } catch (error) {
      if (!hasCode(error, "interrupted") && !(error instanceof Unreachable)) {
        await running.kill().catch(() => {});
      }
      throw error;
    }
  }

  /** Returns at once. With `lossless`, a command whose output is not read is slowed. */
  async start(
    command: string | string[],
    options: Omit<Api["StartCommand"], "cmd"> = {},
  ): Promise<Command> {
    const json = {
      ...options,
      cmd: typeof command === "string" ? ["/bin/sh", "-c", command] : command,
    };
    return this.#transport.send("POST", `${this.#path}/commands`, { json }, async (reply) => {
      const started = (await reply.json()) as Api["StartedCommand"];
      const step = Number(reply.headers.get("Warren-Step")) || undefined;
      return new Command(this.#transport, this.#path, started.id, started, step);
    });
  }

  /** One that was started earlier, perhaps in the sandbox that this is a fork of. */
  command(id: string): Command {
    return new Command(this.#transport, this.#path, id);
  }

  commands(): Promise<Api["Command"][]> {
    return this.#transport.items(`${this.#path}/commands`);
  }

  /** In a sandbox from `code-interpreter-v1`. Variables last between calls. */
  runCode(code: string, options: Omit<Api["RunCode"], "code"> = {}): Promise<Api["CodeResult"]> {
    return this.#transport.call("POST", `${this.#path}/code`, { json: { ...options, code } });
  }

  /** In a sandbox from `desktop`. */
  screenshot(format: "png" | "jpeg" = "png"): Promise<Uint8Array> {
    return this.#transport.bytes(`${this.#path}/screen`, { format });
  }

  #operate<T = Api["Sandbox"]>(verb: string, json: object): Promise<T> {
    return this.#transport.operate("POST", `${this.#path}/${verb}`, { json });
  }

  pause(options: Api["PauseSandbox"] = {}): Promise<Api["Sandbox"]> {
    return this.#operate("pause", options);
  }

  resume(options: Api["ResumeSandbox"] = {}): Promise<Api["Sandbox"]> {
    return this.#operate("resume", options);
  }

  /** Saves its files and memory, and returns the checkpoint's id. */
  async checkpoint(options: Api["CreateCheckpoint"] = {}): Promise<string> {
    const { id } = await this.#operate<Api["Checkpoint"]>("checkpoints", options);
    if (!options.name) this.#unnamedCheckpoints.push(id);
    return id;
  }

  checkpoints(): Promise<Api["Checkpoint"][]> {
    return this.#transport.items(`${this.#path}/checkpoints`);
  }

  rollback(checkpoint: string, options: { keep_current?: boolean } = {}): Promise<Api["Sandbox"]> {
    return this.#operate("rollback", { ...options, checkpoint });
  }

  /** Copies it, with its running processes. */
  async fork(
    count = 1,
    options: Omit<Api["ForkSandbox"], "count"> = {},
  ): Promise<[Sandbox, ...Sandbox[]]> {
    const { sandboxes } = await this.#operate<Api["Forked"]>("fork", { ...options, count });
    const copies = sandboxes.map(({ id }) => new Sandbox(this.#transport, id));
    for (const copy of copies) {
      copy.#parent = this;
      this.#forks.add(copy);
    }
    return copies as [Sandbox, ...Sandbox[]];
  }

  /** Takes on a fork's state, and keeps its own id, policy and ports. */
  promote(fork: Sandbox | string): Promise<Api["Sandbox"]> {
    return this.#operate("promote", { from: typeof fork === "string" ? fork : fork.id });
  }

  /** Its commands, cells and writes, oldest first. */
  steps(): Promise<Api["Step"][]> {
    return this.#transport.items(`${this.#path}/steps`);
  }

  /** With the end of its output. */
  step(n: number): Promise<Api["Step"]> {
    return this.#transport.call("GET", this.#path + route("steps", n));
  }

  /** Takes back the last step, the last `steps`, or all from the step `before` on. */
  undo(options: Api["UndoSteps"] = {}): Promise<Api["Undone"]> {
    return this.#operate("undo", options);
  }

  /** The paths that were added, changed and removed. */
  diff(query: Comparison = {}): Promise<Api["Diff"]> {
    return this.#transport.call("GET", `${this.#path}/diff`, { query });
  }

  /** The same changes, for `git apply`. */
  patch(query: Comparison = {}): Promise<Uint8Array> {
    return this.#transport.bytes(`${this.#path}/diff`, { ...query, format: "patch" });
  }
}
