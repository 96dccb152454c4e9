// Requests: keys, retries, pages and operations.

import { ApiError, hasCode, Unreachable } from "./errors.js";
import { findServer, type Server } from "./server.js";
import type { Api } from "./types.js";

export interface Connection {
  /** WARREN_URL by default, and then the local server's. */
  url?: string;
  /** WARREN_API_KEY by default, and then the local server's. */
  key?: string;
  /** Another project for an admin to act in; WARREN_PROJECT by default. */
  project?: string;
  /** How long a request that fails for a passing reason is repeated; 60 by default. */
  retry_s?: number;
}

/** A stream or an iterable is sent as it comes, and so is not retried. */
export type Content = string | Uint8Array | Blob | AsyncIterable<Uint8Array>;
export type Query = Record<string, string | number | boolean | string[] | null | undefined>;

export interface Parts {
  query?: Query;
  json?: unknown;
  content?: Content;
  headers?: Record<string, string>;
  signal?: AbortSignal;
}

/** Of one long poll: less than proxies allow a silent connection. */
export const WAIT = { Prefer: "wait=25" };
/** Refusals that pass by themselves, and after which nothing has happened. */
const PASSING: Api["Code"][] = [
  "idempotency_key_busy",
  "node_unavailable",
  "sandbox_starting",
  "storage_unavailable",
  "too_many_requests",
];
/** From a proxy whose server is restarting. */
const BAD_GATEWAY = [502, 503, 504];

/** The path under /v1. Each segment stays one, whatever it holds. */
export function route(...segments: (string | number)[]): string {
  const odd = segments.find((segment) => /^\.{0,2}$/.test(String(segment)));
  if (odd !== undefined) throw new TypeError(`"${odd}" is not a name or an id`);
  return segments.map((segment) => `/${encodeURIComponent(segment)}`).join("");
}

export function labels(metadata: Record<string, string> = {}): Query {
  return Object.fromEntries(Object.entries(metadata).map(([key, it]) => [`metadata.${key}`, it]));
}

/** JSON would turn NaN and Infinity into null, and so a limit into none. */
function finite(name: string, value: unknown): unknown {
  if (typeof value === "number" && !Number.isFinite(value)) {
    throw new RangeError(`${name} must be a finite number, not ${value}`);
  }
  return value;
}

/** For a limit that is kept here, and that NaN would switch off. */
export function limit(name: string, value: number): number {
  if (!(value >= 0)) throw new RangeError(`${name} must be 0 or more, not ${value}`);
  return value;
}

export function sleep(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

/** Paces the attempts at one thing, and gives up some time after the first failure. */
export class Patience {
  #deadline?: number;
  #pauseMs = 100;

  constructor(private readonly seconds: number) {}

  reset(): void {
    this.#deadline = undefined;
    this.#pauseMs = 100;
  }

  /** Waits until the next attempt is due, or throws `error` if there is to be none. */
  async after(error: unknown): Promise<void> {
    // The server is still at work on the first attempt.
    if (hasCode(error, "idempotency_key_busy")) this.#deadline = undefined;
    this.#deadline ??= performance.now() + 1000 * this.seconds;
    const isPassing = error instanceof Unreachable || hasCode(error, ...PASSING);
    if (!isPassing || performance.now() >= this.#deadline) throw error;
    await sleep((this.#pauseMs * (1 + Math.random())) / 2);
    this.#pauseMs = Math.min(2 * this.#pauseMs, 3000);
  }
}

export class Transport {
  readonly retryS: number;
  readonly #connection: Connection;
  #server?: Server;

  constructor(connection: Connection = {}) {
    this.#connection = connection;
    this.retryS = limit("retry_s", connection.retry_s ?? 60);
  }

  /** One attempt, whose body is yet to be read. */
  async open(url: URL | string, init: RequestInit): Promise<Response> {
    // Under any other setting, fetch keeps a copy of a stream, in case it has to send it again.
    const request = new Request(url, { ...init, redirect: "error", window: null });
    const response = await fetch(request, { window: null }).catch(
      unreachable(request.url, init.signal),
    );
    if (response.ok) return response;
    if (response.headers.get("content-type")?.startsWith("application/problem+json")) {
      throw new ApiError((await response.json()) as Api["Problem"]);
    }
    await response.body?.cancel();
    const { status } = response;
    const detail = `${new URL(request.url).host} answered ${status}, and not as Warren does`;
    if (BAD_GATEWAY.includes(status)) throw new Unreachable(detail);
    throw new ApiError({ code: "internal", detail, retryable: false, status });
  }

  /** Repeats the request, with `read` of its reply, for as long as that is safe and may help. */
  async send<T>(
    method: string,
    path: string,
    { query = {}, json, content, headers, signal }: Parts,
    read: (response: Response) => Promise<T>,
  ): Promise<T> {
    this.#server ??= await findServer(this.#connection);
    const url = new URL(`${this.#server.url}/v1${path}`);
    for (const [name, value] of Object.entries(query)) {
      for (const item of [value ?? []].flat()) url.searchParams.append(name, String(item));
    }
    const project = this.#connection.project || globalThis.process?.env.WARREN_PROJECT;
    const hasKey = method === "POST" && content === undefined;
    const init: RequestInit = {
      method,
      signal,
      body: (content ?? JSON.stringify(json, finite)) as RequestInit["body"],
      duplex: "half",
      headers: {
        Authorization: `Bearer ${this.#server.key}`,
        ...(project && { "Warren-Project": project }),
        ...(hasKey && { "Idempotency-Key": crypto.randomUUID() }),
        ...headers,
      },
    };
    const isStream = typeof content === "object" && Symbol.asyncIterator in content;
    // A repeat would be refused because the first had succeeded.
    const hasCondition = url.searchParams.has("if_sha256");
    const isSentOnce = isStream || hasCondition || (method === "POST" && !hasKey);
    const patience = new Patience(isSentOnce ? 0 : this.retryS);
    for (let mayHaveArrived = false; ; ) {
      try {
        return await read(await this.open(url, init)).catch(unreachable(url.href, signal));
      } catch (error) {
        const isGone = error instanceof ApiError && error.status === 404;
        if (method === "DELETE" && mayHaveArrived && isGone) return read(new Response());
        mayHaveArrived ||= error instanceof Unreachable;
        await patience.after(error);
      }
    }
  }

  call<T = void>(method: string, path: string, parts: Parts = {}): Promise<T> {
    return this.send(method, path, parts, async (reply) =>
      JSON.parse((await reply.text()) || "null"),
    );
  }

  bytes(path: string, query: Query): Promise<Uint8Array> {
    return this.send("GET", path, { query }, async (it) => new Uint8Array(await it.arrayBuffer()));
  }

  /** Retried only until its first byte, since a file may change. */
  async *download(path: string, query: Query): AsyncGenerator<Uint8Array> {
    yield* blocksOf(await this.send("GET", path, { query }, async (response) => response));
  }

  /** Every page of a list. */
  async items<T>(path: string, query: Query = {}): Promise<T[]> {
    const items = [];
    for await (const item of this.pages<T>(path, { query })) items.push(item);
    return items;
  }

  /** A log always has a next cursor. With `wait` it is followed, and else read to its end. */
  async *pages<T>(path: string, parts: Parts, wait = false): AsyncGenerator<T> {
    for (let cursor: string | undefined; ; ) {
      const page: { items: T[]; next_cursor?: string | null } = await this.call("GET", path, {
        ...parts,
        query: { ...parts.query, limit: 1000, cursor },
        headers: wait ? WAIT : {},
      });
      yield* page.items;
      if (!page.next_cursor || (page.next_cursor === cursor && !wait)) return;
      cursor = page.next_cursor;
    }
  }

  /** Begins an operation, and returns its result. */
  async operate<T = void>(method: string, path: string, parts: Parts = {}): Promise<T> {
    const begun = await this.call<Api["Operation"]>(method, path, { ...parts, headers: WAIT });
    return begun && this.finish<T>(begun);
  }

  async finish<T>(operation: Api["Operation"], signal?: AbortSignal): Promise<T> {
    const path = route("operations", operation.id);
    while (operation.state === "pending" || operation.state === "running") {
      operation = await this.call("GET", path, { headers: WAIT, signal });
    }
    if (operation.error) throw new ApiError(operation.error);
    return operation.result as T;
  }
}

export async function* blocksOf(
  response: Response,
  signal?: AbortSignal,
): AsyncGenerator<Uint8Array> {
  try {
    yield* response.body ?? [];
  } catch (error) {
    unreachable(response.url, signal)(error);
  }
}

function unreachable(url: string, signal?: AbortSignal | null): (cause: unknown) => never {
  return (cause) => {
    signal?.throwIfAborted();
    const reason = cause instanceof Error ? (cause.cause ?? cause) : cause;
    throw new Unreachable(`no whole answer from ${new URL(url).origin}: ${reason}`, { cause });
  };
}
