import * as resources from "./resources.js";
import { Sandbox } from "./sandbox.js";
import { type Connection, labels, route, Transport, WAIT } from "./transport.js";
import type { Api } from "./types.js";

type Labelled = { metadata?: Record<string, string> };
type Span = Labelled & { from?: Date; to?: Date };

function span({ from, to, metadata }: Span) {
  return { from: from?.toISOString(), to: to?.toISOString(), ...labels(metadata) };
}

/** A server, as one key sees it. */
export class Client {
  readonly transport;
  readonly approvals;
  readonly checkpoints;
  readonly keys;
  readonly nodes;
  readonly projects;
  readonly secrets;
  readonly templates;
  readonly volumes;
  readonly webhooks;

  constructor(connection: Connection = {}) {
    const transport = new Transport(connection);
    this.transport = transport;
    this.approvals = resources.approvals(transport);
    this.checkpoints = resources.checkpoints(transport);
    this.keys = resources.keys(transport);
    this.nodes = resources.nodes(transport);
    this.projects = resources.projects(transport);
    this.secrets = resources.secrets(transport);
    this.templates = resources.templates(transport);
    this.volumes = resources.volumes(transport);
    this.webhooks = resources.webhooks(transport);
  }

  /** Newest first. */
  async sandboxes({
    state,
    metadata,
  }: Labelled & { state?: Api["State"] } = {}): Promise<Sandbox[]> {
    const query = { state, ...labels(metadata) };
    const found = await this.transport.items<Api["Sandbox"]>(route("sandboxes"), query);
    return found.map(({ id }) => new Sandbox(this.transport, id).keep());
  }

  /** Oldest first, from the one `after` an event's id. */
  async *events(
    options: {
      after?: string;
      sandbox?: string;
      type?: string;
      follow?: boolean;
      signal?: AbortSignal;
    } = {},
  ): AsyncGenerator<Api["Event"]> {
    let { after: cursor, follow, signal, ...filters } = options;
    for (;;) {
      const parts = {
        query: { ...filters, cursor, limit: 1000 },
        headers: follow ? WAIT : {},
        signal,
      };
      const page = await this.transport.call<{ items: Api["Event"][] }>(
        "GET",
        route("events"),
        parts,
      );
      yield* page.items;
      if (!page.items.length && !follow) return;
      cursor = page.items.at(-1)?.id ?? cursor;
    }
  }

  usage(options: Span = {}): Promise<Api["Usage"]> {
    return this.transport.call("GET", route("usage"), { query: span(options) });
  }

  usageByPeriod(options: Span & { hourly?: boolean } = {}): Promise<Api["Usage"][]> {
    return this.transport.items(route("usage", "periods"), {
      ...span(options),
      hourly: options.hourly,
    });
  }

  /** What holds the project's space. */
  storage(): Promise<Api["Storage"]> {
    return this.transport.call("GET", route("storage"));
  }

  /** The checkpoints that `warren prune` would delete. */
  prunable(query: { older_than_s?: number } = {}): Promise<Api["Prunable"]> {
    return this.transport.call("GET", route("storage", "prunable"), { query });
  }
}
