// A shell in the sandbox, joined to a screen. It is found again after a pause, a rollback or a
// broken connection.

import { address, call, get, isRefusal } from "../api/client.js";

/** Not every template has bash. */
const LOGIN_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];
/** A WebSocket cannot slow its sender, so one that gets this far ahead of the screen is closed. */
const BACKLOG_BYTES = 1024 * 1024;
/** Of one message, well within the API's limit. */
const INPUT_BYTES = 64 * 1024;

/** @typedef {import("@xterm/xterm").Terminal} Screen */

export class Shell {
  /** @type {string | undefined} */
  #command;
  #generation = 0;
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

  /** @param {boolean} replaying */
  #rewind(replaying) {
    this.#screen.reset();
    this.#offset = 0;
    this.#replaying = replaying;
  }

  /** A token for the shell, which is started if the sandbox has none of ours. @returns {Promise<string>} */
  async #token() {
    const path = ["sandboxes", this.#sandbox];
    const [before, { generation }] = [this.#generation, await get(path)];
    if (this.#command) {
      try {
        const { token } = await call("POST", [...path, "commands", this.#command, "attach"]);
        if (generation !== before) this.#rewind(true);
        this.#generation = generation;
        return token;
      } catch (error) {
        if (!isRefusal(error, "command_not_found")) throw error;
      }
    }
    const { cols, rows } = this.#screen;
    const json = { cmd: LOGIN_SHELL, pty: { cols, rows }, env: { TERM: "xterm-256color" } };
    const { id, attach } = await call("POST", [...path, "commands"], { json });
    this.#command = id;
    this.#generation = generation;
    this.#rewind(false);
    return attach.token;
  }

  /**
   * Lasts as long as one connection, and gives the shell's exit if that ended it.
   * @param {AbortSignal} signal @param {() => void} onOpen @returns {Promise<Exit | undefined>}
   */
  async connect(signal, onOpen) {
    const token = await this.#token();
    if (signal.aborted) return void this.#signalHangUp();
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

  /** A shell that ran on would keep the sandbox from ever being idle. */
  hangUp() {
    // With no connection the sandbox may be paused, and a signal would wake it.
    if (this.#socket && this.#socket.readyState <= WebSocket.OPEN) this.#signalHangUp();
    this.#socket?.close();
  }

  #signalHangUp() {
    const path = ["sandboxes", this.#sandbox, "commands", this.#command ?? "", "signal"];
    // Nobody is left to tell, and a shell that survives is listed among the commands.
    call("POST", path, { json: { signal: "HUP" }, keepalive: true }).catch(() => {});
  }
}
