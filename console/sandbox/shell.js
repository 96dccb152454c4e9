// A shell in the sandbox, joined to a screen. It is found again after a pause, a rollback or a
// broken connection.

import { address, call, GENERATION, isRefusal, send } from "../api/client.js";
import { isAwake } from "./awake.js";
import { LOGIN_SHELL } from "./command-line.js";

/** A WebSocket cannot slow its sender, so one that gets this far ahead of the screen is closed. */
const BACKLOG_BYTES = 1024 * 1024;
/** Of one message, well within the API's limit. */
const INPUT_BYTES = 64 * 1024;

/** @typedef {import("@xterm/xterm").Terminal} Screen */

export class Shell {
  /** @type {string | undefined} */
  #command;
  /** @type {string | null} */
  #generation = null;
  /** The bytes of output that have been shown or skipped. */
  #offset = 0;
  /** Old output may ask the screen questions. Its answers must not be typed into the shell. */
  #replaying = false;
  /** @type {WebSocket | undefined} */
  #socket;
  #sandbox;
  #screen;

  /** @param {string} sandbox @param {Screen} screen */
  constructor(sandbox, screen) {
    this.#sandbox = sandbox;
    this.#screen = screen;
    screen.onData((text) => this.#type(new TextEncoder().encode(text)));
    screen.onBinary((text) => this.#type(Uint8Array.from(text, (byte) => byte.charCodeAt(0))));
    screen.onResize(() => this.#resize());
    for (const name of ["keydown", "paste", "input"]) {
      screen.element?.addEventListener(
        name,
        () => {
          this.#replaying = false;
        },
        { capture: true },
      );
    }
  }

  get #isConnected() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  /** @param {Uint8Array<ArrayBuffer>} bytes */
  #type(bytes) {
    if (this.#replaying || !this.#isConnected) return;
    // A guest that asks questions and reads no answers must not fill the tab's memory.
    if ((this.#socket?.bufferedAmount ?? 0) > BACKLOG_BYTES) return;
    for (let start = 0; start < bytes.length; start += INPUT_BYTES) {
      this.#socket?.send(bytes.subarray(start, start + INPUT_BYTES));
    }
  }

  #resize() {
    const { cols, rows } = this.#screen;
    if (this.#isConnected) this.#socket?.send(JSON.stringify({ resize: { cols, rows } }));
  }

  /** @param {Response} reply @param {"new" | "replay"} output */
  #rewind(reply, output) {
    this.#screen.reset();
    this.#offset = 0;
    this.#generation = reply.headers.get(GENERATION);
    this.#replaying = output === "replay";
  }

  /**
   * A token for the shell, which is started if the sandbox has none of ours.
   * @returns {Promise<string>}
   */
  async #token() {
    const commands = ["sandboxes", this.#sandbox, "commands"];
    if (this.#command) {
      try {
        const reply = await send("POST", [...commands, this.#command, "attach"]);
        // The header, since the sandbox's record changes only once a rollback has ended.
        if (reply.headers.get(GENERATION) !== this.#generation) this.#rewind(reply, "replay");
        return (await reply.json()).token;
      } catch (error) {
        if (!isRefusal(error, "command_not_found")) throw error;
      }
    }
    const { cols, rows } = this.#screen;
    const json = { cmd: LOGIN_SHELL, pty: { cols, rows }, env: { TERM: "xterm-256color" } };
    const reply = await send("POST", commands, { json });
    const { id, attach } = await reply.json();
    this.#command = id;
    this.#rewind(reply, "new");
    return attach.token;
  }

  /**
   * Lasts as long as one connection, and gives the shell's exit if that ended it.
   * @param {AbortSignal} signal @param {() => void} onOpen @returns {Promise<Exit | undefined>}
   */
  async connect(signal, onOpen) {
    const token = await this.#token();
    if (signal.aborted) return void this.hangUp();
    const url = address(["attach", this.#sandbox, this.#command ?? ""], {
      token,
      offset: this.#offset,
    });
    const socket = new WebSocket(url.href.replace(/^http/, "ws"));
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      this.#resize();
      onOpen();
    };
    return new Promise((resolve, reject) => {
      let backlog = 0;
      /** @param {Exit} [exit] */
      const end = (exit) => {
        socket.onmessage = socket.onclose = null;
        socket.close();
        if (exit) this.#command = undefined;
        this.#screen.write("", () => resolve(exit));
      };
      socket.onclose = ({ reason }) => reject(new Error(reason || "the connection broke"));
      socket.onmessage = ({ data }) => {
        if (typeof data === "string") {
          const notice = JSON.parse(data);
          if (notice.event === "gap") this.#offset += notice.data.bytes;
          if (notice.event === "exit") end(notice.data);
          if (notice.event === "interrupted") end();
          return;
        }
        this.#offset += data.byteLength;
        backlog += data.byteLength;
        this.#screen.write(new Uint8Array(data), () => {
          backlog -= data.byteLength;
        });
        if (backlog > BACKLOG_BYTES) end();
      };
    });
  }

  /** Nobody could reach a shell that ran on. */
  async hangUp() {
    const [command, wasConnected] = [this.#command, this.#isConnected];
    this.#socket?.close();
    try {
      // A signal would wake a paused sandbox.
      if (!command || !(wasConnected || (await isAwake(this.#sandbox)))) return;
      const path = ["sandboxes", this.#sandbox, "commands", command, "signal"];
      await call("POST", path, { json: { signal: "HUP" }, keepalive: true });
    } catch {
      // Nobody is left to tell, and a shell that survives is listed among the commands.
    }
  }
}
