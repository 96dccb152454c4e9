// Requests to the public API. Addresses are relative, so a proxy may serve Warren under a prefix.

/** Items on a page, and so in any list here. */
export const LIST_ITEMS = 1000;
/** Of one long poll: less than proxies allow a silent connection. */
export const WAIT = { Prefer: "wait=25" };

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
  constructor({ code, detail }) {
    super(detail);
    this.code = code;
  }
}

/** @param {unknown} error @param {...string} codes */
export function isRefusal(error, ...codes) {
  return error instanceof Refused && codes.includes(error.code);
}

/** @type {{ key: string, onRejected: (refusal: Refused) => void } | undefined} */
let credentials;

/** @param {string} key @param {(refusal: Refused) => void} onRejected */
export function useKey(key, onRejected) {
  credentials = { key, onRejected };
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
    headers: { Authorization: `Bearer ${key ?? credentials?.key}`, ...headers },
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
  request.setRequestHeader("Authorization", `Bearer ${credentials?.key}`);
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
 * Asks for an operation, and gives its result.
 * @param {string} method @param {string[]} path @param {Options} [options]
 */
export async function operate(method, path, options) {
  return finish(await call(method, path, { ...options, headers: WAIT }));
}

/** @param {Operation} operation @param {AbortSignal} [signal] */
export async function finish(operation, signal) {
  while (operation.state === "pending" || operation.state === "running") {
    operation = await get(["operations", operation.id], { headers: WAIT, signal });
  }
  if (operation.error) throw new Refused(operation.error);
  return operation.result;
}
