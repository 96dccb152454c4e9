// JSON Schema, for reading. A named object opens on demand, so one that holds itself is no trouble.

import { fill, h } from "../ui/dom.js";

/**
 * @typedef {object} Schema
 * @property {string} [$ref]
 * @property {string | string[]} [type]
 * @property {string} [description]
 * @property {unknown[]} [enum]
 * @property {Schema} [items]
 * @property {Record<string, Schema>} [properties]
 * @property {Schema | boolean} [additionalProperties]
 * @property {string[]} [required]
 * @property {Schema[]} [allOf]
 * @property {Schema[]} [oneOf]
 *
 * @typedef {{ name: string, schema: Schema, required?: boolean, description?: string, note?: string }} Field
 */

/** Text in which backticks mark code. @param {string} [text] */
export function prose(text) {
  const parts = text?.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
  return parts && h("p", {}, ...parts);
}

/** @param {Schema} schema @returns {Schema[]} What it is made of, or may be. */
function parts({ items, oneOf = [], additionalProperties: values }) {
  return [items ?? [], oneOf, typeof values === "object" ? values : []].flat();
}

/** @param {Schema} schema @returns {string} */
function typeName(schema) {
  if (schema.$ref) return schema.$ref.replace(/.*\//, "");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  const inner = parts(schema).map(typeName).join(" | ");
  if (schema.items) return `list of ${inner}`;
  if (inner) return schema.oneOf ? inner : `map of ${inner}`;
  return [schema.type ?? "object"].flat().join(" | ");
}

/** @param {Schema} schema @param {Record<string, Schema>} schemas */
function resolve(schema, schemas) {
  return (schema.$ref && schemas[typeName(schema)]) || schema;
}

/** @param {Schema} schema @param {Record<string, Schema>} schemas @returns {Field[]} */
export function fieldsOf(schema, schemas) {
  const { properties = {}, required = [], allOf = [] } = resolve(schema, schemas);
  const own = Object.entries(properties).map(([name, schema]) => ({
    name,
    schema,
    required: required.includes(name),
  }));
  return [...allOf.flatMap((part) => fieldsOf(part, schemas)), ...own];
}

/** @param {Schema} schema @param {Record<string, Schema>} schemas @returns {Node[]} */
function disclosures(schema, schemas) {
  if (!schema.$ref && !schema.properties) {
    return parts(schema).flatMap((part) => disclosures(part, schemas));
  }
  const body = h("div", { class: "nested" });
  const ontoggle = () => fill(body, schemaView(schema, schemas));
  return [h("details", { ontoggle }, h("summary", {}, typeName(schema)), body)];
}

/** @param {Field[]} fields @param {Record<string, Schema>} schemas */
export function fieldList(fields, schemas) {
  const rows = fields.flatMap(({ name, schema, required, description, note }) => [
    h("dt", { class: "mono" }, name),
    h(
      "dd",
      {},
      h(
        "span",
        { class: "faint" },
        [typeName(schema), note, required && "required"].filter(Boolean).join(" · "),
      ),
      prose(
        description ??
          schema.description ??
          parts(schema).find((it) => it.description)?.description,
      ),
      ...disclosures(schema, schemas),
    ),
  ]);
  return h("dl", {}, ...rows);
}

/** @param {Schema} schema @param {Record<string, Schema>} schemas @returns {Node} */
export function schemaView(schema, schemas) {
  const [whole, fields] = [resolve(schema, schemas), fieldsOf(schema, schemas)];
  const body = fields.length
    ? [fieldList(fields, schemas)]
    : [h("span", { class: "faint" }, typeName(whole)), ...disclosures(whole, schemas)];
  return h("div", {}, prose(whole.description), ...body);
}
