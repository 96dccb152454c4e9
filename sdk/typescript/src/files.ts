import type { Content, Query, Transport } from "./transport.js";
import type { Api } from "./types.js";

type FileInfo = Api["FileInfo"];

/** The files of a sandbox or a volume. In a sandbox, a relative path starts where commands do. */
export class Files {
  readonly #transport: Transport;
  readonly #owner: string;
  readonly #path: string;
  readonly #view: { user?: string; checkpoint?: string };

  constructor(transport: Transport, owner: string, view = {}) {
    this.#transport = transport;
    this.#owner = owner;
    this.#path = `${owner}/files`;
    this.#view = view;
  }

  /** The same files, as another user of the sandbox. */
  asUser(user: string): Files {
    return new Files(this.#transport, this.#owner, { ...this.#view, user });
  }

  /** The sandbox's files as they were at a checkpoint, for reading. */
  at(checkpoint: string): Files {
    return new Files(this.#transport, this.#owner, { ...this.#view, checkpoint });
  }

  read(path: string): Promise<Uint8Array> {
    return this.#transport.bytes(this.#path, { ...this.#view, path });
  }

  async readText(path: string): Promise<string> {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(await this.read(path));
  }

  /** For a file that is large, or whose size you do not trust. */
  stream(path: string): AsyncGenerator<Uint8Array> {
    return this.#transport.download(this.#path, { ...this.#view, path });
  }

  /** Makes missing folders. With `if_sha256`, replaces only a sandbox's file with that digest. */
  write(
    path: string,
    content: Content,
    { mode, if_sha256 }: { mode?: number; if_sha256?: string } = {},
  ): Promise<FileInfo> {
    const query = { ...this.#view, path, mode: mode?.toString(8), if_sha256 };
    return this.#upload(this.#path, query, content);
  }

  stat(path: string): Promise<FileInfo> {
    return this.#transport.call("GET", `${this.#path}/stat`, { query: { ...this.#view, path } });
  }

  list(path = "."): Promise<FileInfo[]> {
    return this.#transport.items(`${this.#path}/list`, { ...this.#view, path });
  }

  remove(path: string, options: { recursive?: boolean } = {}): Promise<void> {
    const query = { ...this.#view, ...options, path };
    return this.#transport.call("DELETE", this.#path, { query });
  }

  mkdir(path: string): Promise<FileInfo> {
    return this.#transport.call("POST", `${this.#path}/mkdir`, { json: { ...this.#view, path } });
  }

  move(from: string, to: string): Promise<FileInfo> {
    return this.#transport.call("POST", `${this.#path}/move`, {
      json: { ...this.#view, from, to },
    });
  }

  /** A folder's contents, as tar. The guest makes it, so unpack it as untrusted. */
  archive(path: string): AsyncGenerator<Uint8Array> {
    return this.#transport.download(`${this.#path}/archive`, { ...this.#view, path });
  }

  /** Unpacks a tar or tar.gz archive in a folder. */
  extract(path: string, content: Content): Promise<FileInfo> {
    const query = { ...this.#view, path };
    return this.#upload(`${this.#path}/archive`, query, content);
  }

  async #upload(route: string, query: Query, content: Content): Promise<FileInfo> {
    // fetch would send anything else as its description, or as nothing, and so spoil the file.
    const isWhole =
      typeof content === "string" || content instanceof Blob || ArrayBuffer.isView(content);
    if (isWhole) return this.#transport.call("PUT", route, { query, content });
    if (!(Symbol.asyncIterator in Object(content))) {
      throw new TypeError("contents are a string, bytes, a Blob or an async iterable");
    }
    // fetch reports a source that fails as if the server had.
    let failure: unknown;
    async function* blocks(source: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
      try {
        yield* source;
      } catch (error) {
        failure = error;
        throw error;
      }
    }
    const sending = this.#transport.call<FileInfo>("PUT", route, {
      query,
      content: blocks(content),
    });
    return sending.catch((error) => Promise.reject(failure ?? error));
  }
}
