// The machines that sandboxes run on.

import { list } from "../api/client.js";
import { poll } from "../api/poll.js";
import { h } from "../ui/dom.js";
import { mib, status } from "../ui/format.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";
import { gauge } from "../ui/plot.js";
import { table } from "../ui/table.js";

/** @param {NodeInfo} node */
function memory({ memory_reserved_mib: reserved, memory_capacity_mib: capacity }) {
  return [gauge(reserved / capacity), `${mib(reserved)} of ${mib(capacity)}`];
}

/** @param {AbortSignal} signal */
export function nodesPage(signal) {
  const trouble = troubleSpot();
  const nodes = table(
    { label: "Nodes", empty: "No nodes.", key: (/** @type {NodeInfo} */ it) => it.name },
    [
      ["Name", (it) => h("strong", {}, it.name), "name"],
      ["State", (it) => (it.state ? status(it.state) : "–")],
      ["Memory reserved", memory],
      ["VMs", (it) => it.vms, "number"],
      ["Standbys", (it) => it.standbys, "number"],
      ["VMM", (it) => `${it.vmm} ${it.vmm_version}`],
      ["CPU", (it) => it.cpu, "rest faint"],
    ],
  );
  poll(signal, trouble, async () => nodes.show(await list(["nodes"], { signal })));
  return [pageHead("Nodes"), trouble.element, nodes.element];
}
