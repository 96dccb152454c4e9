// What the gateway holds until a person decides.

import { watchApprovals } from "../api/approvals.js";
import { approvalList } from "../sandbox/approval-list.js";
import { h, update } from "../ui/dom.js";
import { troubleSpot } from "../ui/notices.js";
import { pageHead } from "../ui/page.js";

const MOST_COUNTED = 99;

/** For the navigation. It is empty while nothing is pending. */
export function approvalCount() {
  const count = h("span", { class: "count" });
  watchApprovals(({ items: { length } }) => {
    update(count, length > MOST_COUNTED ? `${MOST_COUNTED}+` : length > 0 && length);
  });
  return count;
}

/** @param {AbortSignal} signal */
export function approvalsPage(signal) {
  const trouble = troubleSpot();
  const approvals = approvalList(signal);
  watchApprovals((pending) => {
    approvals.show(pending);
    trouble.show(pending.error);
  }, signal);
  // The trouble is below the list, so that it cannot move a row.
  return [pageHead("Approvals"), approvals.element, trouble.element];
}
