// A curl command for a route of the API.

import { fieldsOf } from "./schema.js";

/** @typedef {import("./schema.js").Schema} Schema */

/** Where the required fields alone would show little. @type {Record<string, unknown>} */
const BODIES = {
  create_sandbox: { name: "demo", network: { allow: ["api.example.com"] } },
  update_sandbox: { idle_timeout_s: 600 },
  fork_sandbox: { count: 2 },
  undo_steps: { steps: 1 },
  build_template: { name: "app", dockerfile: "FROM base\nRUN mkdir app" },
};

/** By the name of a required field. @type {Record<string, unknown>} */
const VALUES = {
  cmd: ["echo", "hello"],
  code: "print(6 * 7)",
  hosts: ["api.example.com"],
  path: "notes.txt",
  port: 8000,
  signal: "TERM",
  cols: 80,
  rows: 24,
};

/** @param {import("./schema.js").Field} field */
function sample({ name, schema }) {
  return VALUES[name] ?? (schema.type === "integer" ? 1 : name.toUpperCase());
}

/** @param {import("./reference.js").Route} route @param {Record<string, Schema>} schemas */
export function example(route, schemas) {
  const { method, path, operationId, parameters = [], requestBody, responses, security } = route;
  const query = parameters
    .filter((it) => it.in === "query" && it.required)
    .map((it) => `${it.name}=${sample(it)}`)
    .join("&");
  const place = path.replace(/\{(\w+)\}/g, (_, name) => `$${name.toUpperCase()}`);
  const schema = requestBody?.content?.["application/json"]?.schema;
  const required = schema ? fieldsOf(schema, schemas).filter((it) => it.required) : [];
  const body =
    BODIES[operationId] ?? Object.fromEntries(required.map((it) => [it.name, sample(it)]));
  const takesToken = security?.some((scheme) => "token" in scheme);
  const verb = method === "get" ? "" : ` -X ${method.toUpperCase()}`;
  return [
    `curl${verb} "$WARREN_URL${place}${query && `?${query}`}"`,
    !security && '-H "Authorization: Bearer $WARREN_API_KEY"',
    takesToken && '-H "Authorization: Bearer $ATTACH_TOKEN"',
    "202" in responses && "-H 'Prefer: wait=60'",
    requestBody && (schema ? `-d '${JSON.stringify(body)}'` : "--data-binary @FILE"),
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}
