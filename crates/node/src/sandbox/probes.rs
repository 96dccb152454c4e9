//! What the task remembers of a running VM from one probe to the next.

use std::time::Duration;

use tokio::time::Instant;
use warren_node_api::Counters;

/// Soon enough to learn the workload's CPU time at launch, and after a first command has begun.
pub(super) const FIRST_PROBE: Duration = Duration::from_millis(500);

/// A workload that uses over 1/20 of a CPU counts as active, even with no command running.
pub(super) const BUSY_DIVISOR: u32 = 20;

pub(super) struct ProbeState {
    pub owes_thaw: bool,
    pub next_probe: Instant,
    pub not_before: Instant,
    pub silent_since: Option<Instant>,
    pub had_commands: bool,
    /// The workload's CPU time at an earlier probe.
    pub probed: Option<(Instant, u64)>,
    pub settings_read: Instant,
    /// When an automatic checkpoint was last considered, and the workload's CPU time then.
    pub last_checkpoint_check: (Instant, Option<u64>),
    /// Whether the VM has yet to be probed since an automatic checkpoint.
    pub just_thawed: bool,
    pub unsaved_changes: bool,
    pub reported: (Instant, Counters),
    /// The problem now shown in `reason`, and the `reason` to restore once it is over.
    pub trouble: Option<(String, Option<String>)>,
}

impl ProbeState {
    pub(super) fn new(counters: Counters) -> Self {
        let now = Instant::now();
        Self {
            owes_thaw: false,
            next_probe: now + FIRST_PROBE,
            not_before: now,
            silent_since: None,
            had_commands: false,
            probed: None,
            settings_read: now,
            last_checkpoint_check: (now, None),
            just_thawed: false,
            unsaved_changes: false,
            reported: (now, counters),
            trouble: None,
        }
    }

    /// Makes the next automatic checkpoint happen, for a VM whose changes are not known.
    pub(super) fn assume_changed(&mut self) {
        self.unsaved_changes = true;
    }

    pub(super) fn has_been_busy(&mut self, cpu_micros: u64) -> bool {
        let (then, earlier) = *self.probed.get_or_insert((Instant::now(), cpu_micros));
        // Over a shorter interval, a single timer tick would look like work.
        if then.elapsed() < FIRST_PROBE / 2 {
            return false;
        }
        self.probed = Some((Instant::now(), cpu_micros));
        Duration::from_micros(cpu_micros.saturating_sub(earlier)) > then.elapsed() / BUSY_DIVISOR
    }
}
