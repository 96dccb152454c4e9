// What a project has beside its sandboxes.

import { Files } from "./files.js";
import { type Content, type Parts, route, type Transport } from "./transport.js";
import type { Api } from "./types.js";

function collection<T>(transport: Transport, name: string) {
  const call = <R = T>(method: string, path: string[], parts?: Parts) =>
    transport.call<R>(method, route(name, ...path), parts);
  const list = () => transport.items<T>(route(name));
  const get = (idOrName: string) => call("GET", [idOrName]);
  const remove = (idOrName: string) => call<void>("DELETE", [idOrName]);
  return { call, list, get, remove };
}

export function checkpoints(transport: Transport) {
  const { call, list, get, remove } = collection<Api["Checkpoint"]>(transport, "checkpoints");
  return {
    list,
    get,
    delete: remove,
    /** As one file, for `import` on another installation. */
    export: (idOrName: string, query: { memory?: boolean } = {}) =>
      transport.download(route("checkpoints", idOrName, "export"), query),
    import: (content: Content, query: { name?: string; memory?: boolean } = {}) =>
      call("POST", ["import"], { query, content }),
  };
}

export function templates(transport: Transport) {
  const { call, list, get, remove } = collection<Api["Template"]>(transport, "templates");
  type Watching = { onEvent?: (event: Api["BuildEvent"]) => void; signal?: AbortSignal };
  return {
    list,
    get,
    delete: remove,
    /** Returns when the build has ended. Aborting it cancels it. */
    async build({ onEvent, signal, ...json }: Api["BuildTemplate"] & Watching) {
      const operation = await call<Api["Operation"]>("POST", [], { json });
      const build = route("templates", "builds", operation.id);
      try {
        const events = transport.pages<Api["BuildEvent"]>(`${build}/log`, { signal }, true);
        if (onEvent) for await (const event of events) onEvent(event);
        return await transport.finish<Api["Template"]>(operation, signal);
      } catch (error) {
        if (signal?.aborted) await transport.call("POST", `${build}/cancel`);
        throw error;
      }
    },
    /** Stores a tar archive for some hours, and returns the id to give as `context`. */
    upload: async (content: Content) =>
      (await call<Api["Upload"]>("PUT", ["uploads", crypto.randomUUID()], { content })).id,
    /** Points `name` at the version that `template` means now. */
    tag: (name: string, template: string) => call("PUT", [name], { json: { template } }),
    /** Offers it to every project. Only an admin may. */
    share: (name: string, shared = true) => call("PATCH", [name], { json: { shared } }),
    clearCache: () => call<void>("DELETE", ["builds", "cache"]),
  };
}

export function volumes(transport: Transport) {
  const { call, list, get, remove } = collection<Api["Volume"]>(transport, "volumes");
  return {
    list,
    get,
    delete: remove,
    create: (name: string, options: { size_mib?: number } = {}) =>
      call("POST", [], { json: { ...options, name } }),
    /** With no sandbox. Paths start at the volume's root. */
    files: (name: string) => new Files(transport, route("volumes", name)),
  };
}

export function secrets(transport: Transport) {
  const { call, list, remove } = collection<Api["Secret"]>(transport, "secrets");
  return {
    list,
    delete: remove,
    set: (name: string, json: Api["SetSecret"]) => call("PUT", [name], { json }),
    /** Changes the hosts that it may be sent to. */
    restrict: (name: string, hosts: string[] | null) => call("PATCH", [name], { json: { hosts } }),
  };
}

/** Requests that the gateway holds until a person decides. */
export function approvals(transport: Transport) {
  const { call, list } = collection<Api["Approval"]>(transport, "approvals");
  return {
    list,
    decide: (id: string, decision: Api["ApprovalDecision"]) =>
      call("POST", [id], { json: { decision } }),
  };
}

export function keys(transport: Transport) {
  const { call, list, remove } = collection<Api["Key"]>(transport, "keys");
  const create = (json: Api["CreateKey"] = {}) => call<Api["CreatedKey"]>("POST", [], { json });
  return { list, create, delete: remove };
}

export function webhooks(transport: Transport) {
  const { call, list, remove } = collection<Api["Webhook"]>(transport, "webhooks");
  const create = (json: Api["CreateWebhook"]) => call<Api["CreatedWebhook"]>("POST", [], { json });
  return { list, create, delete: remove };
}

export function projects(transport: Transport) {
  const { call, list, get, remove } = collection<Api["Project"]>(transport, "projects");
  return {
    list,
    get,
    delete: remove,
    create: (json: Api["CreateProject"]) => call("POST", [], { json }),
    setQuotas: (idOrName: string, quotas: Api["Quotas"]) =>
      call("PATCH", [idOrName], { json: { quotas } }),
  };
}

export function nodes(transport: Transport) {
  const { call, list } = collection<Api["NodeInfo"]>(transport, "nodes");
  return {
    list,
    drain: (name: string) => call("PUT", [name, "drain"]),
    undrain: (name: string) => call("DELETE", [name, "drain"]),
  };
}
