// A sandbox's way out, and its ways in.

import { route, type Transport } from "./transport.js";
import type { Api } from "./types.js";

export function network(transport: Transport, sandbox: string) {
  const path = `${sandbox}/network`;
  return {
    get: () => transport.call<Api["NetworkPolicy"]>("GET", path),
    /** Replaces the whole policy, and returns once that is in force. */
    set: (json: Api["NetworkPolicy"]) =>
      transport.call<Api["NetworkPolicy"]>("PUT", path, { json }),
    /** The gateway's decisions, oldest first. */
    log: ({ follow, signal }: { follow?: boolean; signal?: AbortSignal } = {}) =>
      transport.pages<Api["NetworkDecision"]>(`${path}/log`, { signal }, follow),
  };
}

export function ports(transport: Transport, sandbox: string) {
  const path = `${sandbox}/ports`;
  return {
    /** Gives it a URL. Unless it is public, send its token as `Warren-Port-Token`. */
    expose: (port: number, options: Omit<Api["ExposePort"], "port"> = {}) =>
      transport.call<Api["Port"]>("POST", path, { json: { ...options, port } }),
    unexpose: (port: number) => transport.call("DELETE", path + route(port)),
    list: () => transport.items<Api["Port"]>(path),
  };
}
