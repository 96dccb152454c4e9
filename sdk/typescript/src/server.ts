// Which server to use, and with which key.

import { Unreachable } from "./errors.js";

export interface Server {
  url: string;
  key: string;
}

/** Chooses as the command line does. */
export async function findServer(given: Partial<Server>): Promise<Server> {
  const variables = globalThis.process?.env ?? {};
  let url = (given.url || variables.WARREN_URL || "").trim();
  let key = (given.key || variables.WARREN_API_KEY || "").trim();
  if (!url) {
    const local = await askCommandLine();
    url = local.WARREN_URL;
    key ||= local.WARREN_API_KEY;
  }
  if (!key) throw new Unreachable(`there is no key for ${url}; set WARREN_API_KEY`);
  if (/[^ -~]/.test(key)) throw new Unreachable("the API key holds a character that no key has");
  if (!/^https?:\/\//i.test(url) || !URL.canParse(url)) {
    throw new Unreachable(`"${url}" is not a URL like https://warren.example.com`);
  }
  return { url: url.replace(/\/+$/, ""), key };
}

async function askCommandLine(): Promise<{ WARREN_URL: string; WARREN_API_KEY: string }> {
  try {
    // Imported late, since a runtime without them can still use a remote server.
    const { execFile } = await import("node:child_process");
    const { promisify } = await import("node:util");
    return JSON.parse((await promisify(execFile)("warren", ["env", "--json"])).stdout);
  } catch (cause) {
    const advice = "to use another, set WARREN_URL and WARREN_API_KEY";
    throw new Unreachable(`\`warren env\` found no local server; ${advice}`, { cause });
  }
}
