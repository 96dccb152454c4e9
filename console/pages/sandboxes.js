// The project's sandboxes, live.

import { list } from "../api/client.js";
import { follow } from "../api/follow.js";
import { poll, UNSEEN } from "../api/poll.js";
import { askToCreate, lifecycleButtons } from "../sandbox/lifecycle.js";
import { Usage } from "../sandbox/usage.js";
import { button, input } from "../ui/controls.js";
import { h, update } from "../ui/dom.js";
import { ago, nameOf, oneLine, size, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { href } from "../ui/route.js";
import { table } from "../ui/table.js";

/** Each costs a request into its guest, each period. */
const PLOTTED = 24;

/** @param {Sandbox} sandbox */
function labels({ metadata }) {
  return Object.entries(metadata).map(([key, value]) => `${key}=${value}`);
}

/** @param {AbortSignal} signal */
export function sandboxesPage(signal) {
  /** @type {{ items: Sandbox[], more?: boolean }} */
  let page = { items: [] };
  const usage = new Usage(signal);
  const trouble = troubleSpot();
  const summary = h("span", { class: "faint" });
  const filter = input({
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter",
    oninput: draw,
  });
  const rows = table(
    { label: "Sandboxes", empty: "No sandboxes.", key: (/** @type {Sandbox} */ it) => it.id },
    [
      ["Name", (it) => h("a", { href: href(["sandboxes", it.id]) }, nameOf(it)), "name"],
      ["State", (it) => h("span", { title: it.reason ?? undefined }, status(it.state))],
      ["CPU", (it) => usage.cpu(it), "figure"],
      ["Memory", (it) => usage.memory(it), "figure"],
      ["Template", (it) => it.template, "name"],
      ["Size", size, "faint"],
      ["Metadata", (it) => oneLine(labels(it).join("  ").slice(0, 200)), "rest faint mono"],
      ["Created", (it) => ago(it.created_at), "faint"],
      ["Actions", (it) => lifecycleButtons(it, "quiet", () => refresh()), "actions"],
    ],
  );

  function matching() {
    const wanted = filter.value.trim().toLowerCase();
    return page.items.filter((it) =>
      [it.id, it.name, it.state, it.template, it.node, ...labels(it)].some((text) =>
        text?.toLowerCase().includes(wanted),
      ),
    );
  }

  function draw() {
    const running = page.items.filter((it) => it.state === "running").length;
    const unplotted = running > PLOTTED ? `; the first ${PLOTTED} are plotted` : "";
    update(summary, `${running} of ${page.items.length} running${unplotted}`);
    rows.show({ ...page, items: matching() });
  }

  const remeasure = poll(signal, UNSEEN, async () => {
    const running = matching().filter((it) => it.state === "running");
    if (running.length) usage.measure(running.slice(0, PLOTTED)).then(draw);
  });
  const refresh = follow(
    signal,
    trouble,
    () => ({ type: "sandbox.*" }),
    async () => {
      const isFirst = page.more === undefined;
      page = await list(["sandboxes"], { signal });
      draw();
      if (isFirst) remeasure();
    },
  );

  const create = button("New sandbox", () => askToCreate(), { class: "primary" });
  return [pageHead("Sandboxes", summary, filter, create), trouble.element, rows.element];
}
