// Requests to the public API. Addresses are relative, so a proxy may serve Warren under a prefix.

import { delay } from "./poll.js";

/** Items on a page, and so in any list here. */
export const LIST_ITEMS = 1000;
/** Of one long poll: less than proxies allow a silent connection. */
export const WAIT = { Prefer: "wait=25" };
export const GENERATION = "Warren-Generation";
const RETRY_MS = 1000;

/**
 * @typedef {object} Options
 * @property {Record<string, string | number | null | undefined>} [query] Empty values are left out.
 * @property {unknown} [json]
 * @property {Record<string, string>} [headers]
 * @property {AbortSignal} [signal]
 * @property {boolean} [keepalive] Outlives the page.
 * @property {string} [key] In place of the session's.
 */

/** A problem document, from a reply or from a failed operation. */
export class Refused extends Error {
  /** @param {Problem} problem */
  constructor({ code, detail, retryable }) {
    super(detail);
    this.code = code;
    this.retryable = retryable;
  }
}

/** @param {unknown} error @param {...string} codes */
export function isRefusal(error, ...codes) {
  return error instanceof Refused && codes.includes(error.code);
}

/** Whether asking again would get the same answer. @param {unknown} error */
export function isFinal(error) {
  return error instanceof Refused && !error.retryable;
}

/** @type {{ key: string, onRejected: (refusal: Refused) => void } | undefined} */
let credentials;

/** @param {string} key @param {(refusal: Refused) => void} onRejected */
export function useKey(key, onRejected) {
  credentials = { key, onRejected };
}

/** The project that an admin has opened, if it is not the key's own. @type {string | undefined} */
let project;

/** @param {string | undefined} id */
export function useProject(id) {
  project = id;
}

/** @param {string[]} path @param {string} [key] @returns {Record<string, string>} */
function identify(path, key) {
  // The list of projects is the way back, so it must work though the open one has been deleted.
  const named = project && !key && path[0] !== "projects" ? { "Warren-Project": project } : null;
  return { Authorization: `Bearer ${key ?? credentials?.key}`, ...named };
}

/**
 * @param {string[]} path What follows `/v1`, a segment at a time.
 * @param {Options["query"]} query
 */
export function address(path, query = {}) {
  // A URL cannot hold these, and would name something else without them.
  const odd = path.find((segment) => /^\.{0,2}$/.test(segment));
  if (odd !== undefined) throw new Error(`"${odd}" is not a name or an id`);
  const url = new URL(`v1/${path.map(encodeURIComponent).join("/")}`, document.baseURI);
  for (const [name, value] of Object.entries(query)) {
    if (value) url.searchParams.set(name, String(value));
  }
  return url;
}

/** @param {string} method @param {string[]} path @param {Options} options */
export async function send(method, path, { query, json, key, headers, ...rest } = {}) {
  const request = new Request(address(path, query), {
    method,
    headers: { ...identify(path, key), ...headers },
    body: JSON.stringify(json),
    cache: "no-store",
    ...rest,
  });
  const response = await fetch(request).catch((error) => {
    throw request.signal.aborted ? error : new Error(`no answer from the server: ${error.message}`);
  });
  return checked(response, key);
}

/** @param {Response} response @param {string} [key] */
async function checked(response, key) {
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  if (!problem?.code) throw new Error(`the server answered ${response.status}`);
  const refusal = new Refused(problem);
  if (refusal.code === "unauthenticated" && !key) credentials?.onRejected(refusal);
  throw refusal;
}

/**
 * A PUT that tells how many bytes have gone, which `fetch` cannot.
 * @param {string[]} path @param {Options["query"]} query @param {Blob} body
 * @param {(sent: number) => void} onProgress
 */
export async function upload(path, query, body, onProgress) {
  const request = new XMLHttpRequest();
  request.open("PUT", address(path, query));
  for (const header of Object.entries(identify(path))) request.setRequestHeader(...header);
  request.upload.onprogress = ({ loaded }) => onProgress(loaded);
  await new Promise((resolve, reject) => {
    request.onload = resolve;
    request.onerror = () => reject(new Error("no answer from the server"));
    request.send(body);
  });
  await checked(new Response(request.responseText, { status: request.status }));
}

/** @param {string} method @param {string[]} path @param {Options} [options] */
export async function call(method, path, options) {
  const response = await send(method, path, options);
  return response.status === 204 ? null : response.json();
}

/** @param {string[]} path @param {Options} [options] */
export function get(path, options) {
  return call("GET", path, options);
}

/**
 * The first page, and whether there is more.
 * @param {string[]} path @param {Options} options
 */
export async function list(path, options = {}) {
  const page = await get(path, { ...options, query: { ...options.query, limit: LIST_ITEMS } });
  return { items: page.items, more: page.next_cursor !== null };
}

/**
 * At most `limit` bytes of a reply, whatever length it claims.
 * @param {string[]} path @param {number} limit @param {Options} options
 */
export async function readStart(path, limit, options) {
  const reader = (await send("GET", path, options)).body?.getReader();
  const chunks = [];
  let length = 0;
  while (reader && length <= limit) {
    const { value } = await reader.read();
    if (!value) break;
    chunks.push(value);
    length += value.length;
  }
  await reader?.cancel();
  // A blob shares the console's origin, so it must never have a type that a browser would run.
  return {
    content: new Blob(chunks).slice(0, limit, "application/octet-stream"),
    cut: length > limit,
  };
}

/**
 * Repeats `attempt` until it succeeds, is refused for good, or `signal` aborts. Whatever follows a
 * stream or an operation goes through this, and so outlasts a broken connection or a restart.
 * @template T @param {() => Promise<T>} attempt It must be safe to repeat.
 * @param {AbortSignal} [signal] @param {import("./poll.js").Trouble} [trouble]
 */
export async function persist(attempt, signal, trouble) {
  for (;;) {
    try {
      const result = await attempt();
      trouble?.show();
      return result;
    } catch (error) {
      signal?.throwIfAborted();
      if (isFinal(error)) throw error;
      trouble?.show(error);
      await delay(RETRY_MS, signal);
    }
  }
}

/**
 * Asks for an operation, and gives its result.
 * @param {string} method @param {string[]} path @param {Options} [options]
 */
export async function operate(method, path, options) {
  const headers = { ...options?.headers, ...WAIT };
  const { error, result } = await ended(await call(method, path, { ...options, headers }));
  if (error) throw new Refused(error);
  return result;
}

/** @param {Operation} operation */
export function hasEnded({ state }) {
  return state === "succeeded" || state === "failed";
}

/** Waits for it to end. @param {Operation} operation @param {AbortSignal} [signal] */
export async function ended(operation, signal) {
  const path = ["operations", operation.id];
  while (!hasEnded(operation)) {
    operation = await persist(() => get(path, { headers: WAIT, signal }), signal);
  }
  return operation;
}
