/** Sandboxes for AI agents that fork, roll back and undo. */

export { Client } from "./client.js";
export { type Chunk, Command, Result } from "./command.js";
export { ApiError, CommandFailed, hasCode, Unreachable, WarrenError } from "./errors.js";
export { Files } from "./files.js";
export { type CommandOptions, type Comparison, Sandbox } from "./sandbox.js";
export type { Connection, Content } from "./transport.js";
export type { Api } from "./types.js";
