// The API's routes and objects, from the server's own OpenAPI document.

import { input } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { example } from "./example.js";
import { fieldList, prose, schemaView } from "./schema.js";

/**
 * @typedef {import("./schema.js").Schema} Schema
 * @typedef {{ description?: string, content?: Record<string, { schema?: Schema }> }} Body
 * @typedef {object} Route
 * @property {string} method
 * @property {string} path
 * @property {string} operationId
 * @property {object[]} [security] Absent if it takes an API key.
 * @property {string[]} [tags]
 * @property {string} [summary]
 * @property {string} [description]
 * @property {{ name: string, in: string, required?: boolean, description?: string, schema: Schema }[]} [parameters]
 * @property {Body} [requestBody]
 * @property {Record<string, Body>} responses
 */

/** @param {string} title @param {Body} body @param {Record<string, Schema>} schemas */
function bodyView(title, { description, content = {} }, schemas) {
  const forms = Object.entries(content).map(([type, { schema }]) =>
    schema && type.endsWith("json") ? schemaView(schema, schemas) : h("code", {}, type),
  );
  return [h("h3", {}, title), prose(description), ...forms];
}

/** @param {Route} route @param {Record<string, Schema>} schemas */
function routeView(route, schemas) {
  const { description, parameters = [], requestBody, responses } = route;
  const fields = parameters.map((it) => ({ ...it, note: it.in }));
  const replies = Object.entries(responses);
  const problems = replies.map(([status]) => status).filter((status) => !(Number(status) < 400));
  return [
    prose(description),
    h("h3", {}, "Example"),
    h("pre", { class: "example" }, example(route, schemas)),
    fields.length > 0 && h("h3", {}, "Parameters"),
    fieldList(fields, schemas),
    ...(requestBody ? bodyView("Request", requestBody, schemas) : []),
    ...replies
      .filter(([status]) => !problems.includes(status))
      .flatMap(([status, body]) => bodyView(`Reply ${status}`, body, schemas)),
    problems.length > 0 && h("h3", {}, "Problems"),
    h("p", { class: "mono" }, problems.join(" ")),
  ];
}

/** @param {Route} route @param {Record<string, Schema>} schemas */
function routeEntry(route, schemas) {
  const body = h("div", { class: "body" });
  const summary = h(
    "summary",
    {},
    h("span", { class: `method ${route.method}` }, route.method.toUpperCase()),
    h("span", { class: "mono" }, route.path),
    h("span", { class: "faint" }, route.summary),
  );
  const ontoggle = () => fill(body, ...routeView(route, schemas));
  return h("details", { class: "route", ontoggle }, summary, body);
}

function authentication() {
  const url = new URL(".", document.baseURI).href.replace(/\/$/, "");
  return h(
    "section",
    { class: "card padded", "aria-label": "Authentication" },
    h("h2", {}, "Authentication"),
    prose(
      "Send an API key as `Authorization: Bearer KEY`. Make one with `warren key create`, or use " +
        "`admin.key` in the server's data directory. The examples expect these variables, and one " +
        "for each id or name in a path, such as `$SANDBOX`.",
    ),
    h("pre", { class: "example" }, `export WARREN_URL=${url} WARREN_API_KEY=KEY`),
  );
}

/** Every word must occur, in any order. @param {Route} route @param {string} search */
function matches({ method, path, summary, operationId, tags }, search) {
  const text = `${method} ${path} ${summary} ${operationId} ${tags}`.toLowerCase();
  const words = search.toLowerCase().split(/\s+/);
  return words.every((word) => text.includes(word));
}

/** @param {AbortSignal} signal */
export function referencePage(signal) {
  const trouble = troubleSpot();
  const sections = h("div", { class: "stack" });
  const filter = input({ type: "search", placeholder: "Filter", "aria-label": "Filter" });

  async function load() {
    const response = await fetch("openapi.json", { signal });
    if (!response.ok) throw new Error(`the server answered ${response.status} for openapi.json`);
    const { paths, components } = await response.json();
    /** @type {Route[]} */
    const routes = Object.entries(paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, route]) => ({ ...route, method, path })),
    );
    const draw = () => {
      const matching = routes.filter((route) => matches(route, filter.value));
      const groups = [...Map.groupBy(matching, (route) => route.tags?.[0])].flatMap(
        ([tag, group]) => [
          h("h2", { class: "tag" }, tag),
          h("div", { class: "card" }, ...group.map((it) => routeEntry(it, components.schemas))),
        ],
      );
      fill(
        sections,
        ...groups,
        groups.length === 0 && h("p", { class: "faint" }, "No route matches."),
      );
    };
    filter.addEventListener("input", draw);
    draw();
  }

  load().catch(trouble.show);
  const source = h("a", { href: "openapi.json" }, "openapi.json");
  return [pageHead("API reference", source, filter), trouble.element, authentication(), sections];
}
