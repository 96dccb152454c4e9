// The console's key. It is kept in this tab's storage, which only this origin can read, and is sent
// as a header. A cookie would not do: a guest's page may be on the same site.

import { call, get, isRefusal, useKey, useProject } from "./client.js";

const SESSION_SECONDS = 12 * 60 * 60;
const STORED = "session";
const FAREWELL = "farewell";

/**
 * @typedef {object} Session
 * @property {string} key
 * @property {string} [id] If the console made it.
 * @property {string} project Its name.
 * @property {string} [opened] The project's id, if an admin has left the key's own.
 * @property {Role | "admin"} [role]
 */

/** @typedef {{ kind: "wanted" | "offered" | "changed", session?: Session }} Word Between tabs. */

/** Reaches this origin's other tabs, and no other page. */
const tabs = new BroadcastChannel("session");

/** @param {Word} word */
function tell(word) {
  tabs.postMessage(word);
}

/** @param {Session} session */
function store(session) {
  sessionStorage.setItem(STORED, JSON.stringify(session));
}

/** @returns {Session | null} */
export function stored() {
  return JSON.parse(sessionStorage.getItem(STORED) ?? "null");
}

/** Uses the stored session, if there is one, and offers it to tabs that open later. */
export function resume() {
  const session = stored();
  if (!session) return null;
  useKey(session.key, (refusal) => forget(`You were signed out: ${refusal.message}`));
  useProject(session.opened);
  tabs.onmessage = async (/** @type {MessageEvent<Word>} */ { data }) => {
    if (data.kind === "wanted") return tell({ kind: "offered", session });
    if (data.kind === "offered" || data.session?.key === session.key) return;
    // The browser has one session, so this tab follows the one that signed in or out.
    tabs.onmessage = null;
    useKey(session.key, () => {});
    sessionStorage.removeItem(STORED);
    await revoke(session).catch(() => {});
    if (!data.session) return forget("");
    store(data.session);
    location.reload();
  };
  return session;
}

/** @param {() => void} then Called if another tab is signed in, and shares its session. */
export function borrow(then) {
  tabs.onmessage = (/** @type {MessageEvent<Word>} */ { data }) => {
    if (!data.session) return;
    tabs.onmessage = null;
    store(data.session);
    then();
  };
  tell({ kind: "wanted" });
}

/**
 * Swaps a key for one that expires, so that the lasting one is never stored.
 * @param {string} key
 */
export async function signIn(key) {
  /** @type {(admin: boolean) => Promise<CreatedKey>} */
  const create = (admin) =>
    call("POST", ["keys"], {
      key,
      json: { name: "console", admin, expires_in_s: SESSION_SECONDS, session: true },
    });
  /** @param {unknown} error */
  const unlessForbidden = (error) => (isRefusal(error, "forbidden") ? null : Promise.reject(error));
  const made =
    (await create(true).catch(unlessForbidden)) ?? (await create(false).catch(unlessForbidden));
  // A key for one sandbox can make no other, so it is used as it is.
  /** @type {Session} */
  const session = made
    ? {
        key: made.key,
        id: made.id,
        role: made.admin ? "admin" : made.role,
        project: (await get(["projects", made.project_id], { key })).name,
      }
    : { key, project: "one sandbox" };
  const earlier = stored();
  store(session);
  tell({ kind: "changed", session });
  // It may have expired already.
  await revoke(earlier).catch(() => {});
}

/**
 * Spends a link of `warren console`, so that the copy in the browser's history opens nothing.
 * @param {string} ticket `ID.KEY`
 */
export async function signInWithLink(ticket) {
  const [id = "", key = ""] = ticket.split(".");
  await signIn(key);
  await call("DELETE", ["keys", id], { key });
}

/** For an admin, and for this tab alone. @param {Project} project */
export function openProject({ id, name }) {
  const session = stored();
  if (session) store({ ...session, project: name, opened: id });
  history.pushState(null, "", "#/sandboxes");
  location.reload();
}

export async function signOut() {
  const stays = "You are signed out, but the key could not be deleted. It expires within 12 hours.";
  tabs.onmessage = null;
  tell({ kind: "changed" });
  forget(
    await revoke(stored()).then(
      () => "",
      () => stays,
    ),
  );
}

/** @param {Session | null} session */
async function revoke(session) {
  if (!session?.id) return;
  await call("DELETE", ["keys", session.id], { key: session.key }).catch((error) => {
    // Another tab may have been first.
    if (!isRefusal(error, "unauthenticated", "not_found")) throw error;
  });
}

/** A new page holds nothing of what the key showed. @param {string} reason */
function forget(reason) {
  sessionStorage.clear();
  sessionStorage.setItem(FAREWELL, reason);
  location.reload();
}

/** Why this tab's last session ended, or null if it has had none. */
export function farewell() {
  return sessionStorage.getItem(FAREWELL);
}
