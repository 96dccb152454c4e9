import type { components } from "./schema.js";

/** The API's own objects, by name, as in `Api["Sandbox"]`. */
export type Api = components["schemas"];
