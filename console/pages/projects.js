// Each project's use beside its quotas. An admin sees them all, and can open any.

import { call, list } from "../api/client.js";
import { follow } from "../api/follow.js";
import { openProject, stored } from "../api/session.js";
import { button, field, input, rowButton } from "../ui/controls.js";
import { ask, confirmDelete } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { ago, mib } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { gauge } from "../ui/plot.js";
import { table } from "../ui/table.js";

/** @type {[Resource, label: string][]} */
const QUOTAS = [
  ["sandboxes", "Sandboxes"],
  ["memory_mib", "Memory, MiB"],
  ["storage_mib", "Storage, MiB"],
];

/** @param {Resource} resource @param {(count: number) => string} spell */
function share(resource, spell) {
  return (/** @type {Project} */ { used, quotas }) => {
    const [count, quota] = [used?.[resource], quotas[resource]];
    if (count === undefined) return "–";
    if (quota === null) return spell(count);
    return [gauge(count / quota), `${spell(count)} of ${spell(quota)}`];
  };
}

/** @param {Project | undefined} project None makes one. @param {() => void} then */
function askForQuotas(project, then) {
  const rule = { type: "number", min: 0, "data-rule": "must be a whole number, or empty" };
  const quotaFields = QUOTAS.map(([name, label]) =>
    field(
      label,
      input({ name, ...rule, placeholder: "no limit", value: project?.quotas[name] ?? "" }),
    ),
  );
  const fields = [
    !project && field("Name", input({ name: "name", required: true })),
    h("div", { class: "row" }, ...quotaFields),
  ];
  const title = project ? `Quotas of ${project.name}` : "New project";
  ask({ title, verb: "Save", fields }, async (values) => {
    const typed = Object.fromEntries(QUOTAS.map(([name]) => [name, values.number(name)]));
    // The request replaces all quotas, also those that the form does not show.
    const quotas = { ...project?.quotas, ...typed };
    if (project) await call("PATCH", ["projects", project.id], { json: { quotas } });
    else await call("POST", ["projects"], { json: { name: values.text("name"), quotas } });
    then();
  });
}

/** @param {Project} project @param {() => void} then */
function adminButtons(project, then) {
  const remove = () => call("DELETE", ["projects", project.id]).then(then);
  const effect = "Its keys, secrets and webhooks go too. It must have no sandbox or checkpoint.";
  return [
    rowButton("Open", project.name, () => openProject(project), "leading"),
    rowButton("Quotas", `of ${project.name}`, () => askForQuotas(project, then)),
    rowButton("Delete", project.name, () => confirmDelete(project.name, remove, effect)),
  ];
}

/** @param {AbortSignal} signal */
export function projectsPage(signal) {
  const isAdmin = stored()?.role === "admin";
  const trouble = troubleSpot();
  const projects = table(
    { label: "Projects", empty: "No projects.", key: (/** @type {Project} */ it) => it.id },
    [
      ["Name", (it) => h("strong", {}, it.name), "name"],
      ["Sandboxes", share("sandboxes", String), "figure"],
      ["Memory", share("memory_mib", mib), "figure"],
      ["Storage", share("storage_mib", mib), "figure"],
      ["Created", (it) => ago(it.created_at), "rest faint"],
      ["Actions", (it) => isAdmin && adminButtons(it, refresh), "actions"],
    ],
  );
  /** @type {() => void} */
  const refresh = follow(
    signal,
    trouble,
    () => ({ type: "project.*,sandbox.*" }),
    async () => projects.show(await list(["projects"], { signal })),
  );
  const create = button("New project", () => askForQuotas(undefined, refresh), {
    class: "primary",
  });
  return [pageHead("Projects", isAdmin && create), trouble.element, projects.element];
}
