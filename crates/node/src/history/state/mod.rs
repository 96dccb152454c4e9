//! What a node knows of one sandbox's recent steps, and the rules for when they need a checkpoint.
//! Nothing here waits.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use warren_model::limits::STEP_OUTSIDE_ENTRIES;
use warren_model::{CheckpointId, Outside, StepId, StepKind};
use warren_node_api::{NewStep, RecentSteps, StepDetails, StepRecord};
use warren_protocol::{Activity, STEP_OUTPUT_BYTES};

/// Requests that overlap share the state before the first of them, for this long.
const SHARING_TIME: Duration = Duration::from_secs(2);
/// For this long, a launch is as current as a capture that a step has waited for.
const FRESH_TIME: Duration = Duration::from_millis(100);
/// While the record store is away, steps beyond this many are not recorded.
const UNSAVED_STEPS: usize = 1000;

#[derive(Default)]
pub(super) struct State {
    /// The sandbox's `undo` option.
    pub keeps_states: bool,
    pub captures: CaptureCounts,
    last_n: u64,
    /// Those that may still change, or are not saved.
    steps: BTreeMap<u64, Tracked>,
    /// The newest step that is not undone.
    newest: Option<u64>,
    basis: Option<Basis>,
    /// A step has changed something since the basis.
    is_dirty: bool,
    /// The guest has no process, so nothing changes between steps.
    is_quiet: bool,
    /// When the VM was launched from the basis, until a step begins.
    launched_at: Option<Instant>,
    /// The newest step, if no other has run beside it.
    alone: Option<u64>,
    group: Option<Group>,
    capture: Option<CaptureStage>,
    is_capture_requested: bool,
}

/// The checkpoint with memory that the VM was last launched from or captured as.
struct Basis {
    checkpoint: CheckpointId,
    /// The newest step that had begun by then.
    last_n: u64,
}

pub(crate) struct Launched {
    pub checkpoint: CheckpointId,
    pub at: Instant,
}

/// Steps that share the state before them.
struct Group {
    before: Option<CheckpointId>,
    first_n: u64,
    until: Instant,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct CaptureCounts {
    stopped: u64,
    failed: u64,
}

#[derive(PartialEq)]
enum CaptureStage {
    /// What it will hold is not fixed yet.
    Stopping,
    Storing,
}

struct Tracked {
    record: StepRecord,
    progress: Progress,
    revision: u64,
    saved_revision: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// Its request is open.
    Open,
    /// Its command runs on by itself.
    Followed,
    AwaitsCapture,
    InCapture,
    Settled,
}

/// How a step ended.
#[derive(Default)]
pub(super) struct Ending {
    pub exit_code: Option<i32>,
    pub timed_out: bool,
    pub output: String,
    pub changed: bool,
    pub left_processes: bool,
    /// `None` if the agent did not say.
    pub activity: Option<Activity>,
}

impl Tracked {
    fn is_running(&self) -> bool {
        matches!(self.progress, Progress::Open | Progress::Followed)
    }

    fn edit(&mut self) -> &mut StepRecord {
        self.revision += 1;
        &mut self.record
    }
}

/// Steps.
impl State {
    /// For a new VM. `launch` is `None` unless it has just been launched with memory.
    pub(super) fn restart(&mut self, launch: Option<Launched>) {
        self.launched_at = launch.as_ref().map(|launch| launch.at);
        self.basis = launch.map(|it| Basis { checkpoint: it.checkpoint, last_n: u64::MAX });
        (self.is_dirty, self.is_quiet, self.alone, self.group) = (false, false, None, None);
        (self.capture, self.is_capture_requested, self.newest) = (None, false, None);
    }

    /// The VM is gone. Its commands may come back with its memory, but no open request does.
    pub(super) fn stop(&mut self) {
        for n in Vec::from_iter(self.steps.keys().copied()) {
            match self.steps.get_mut(&n) {
                Some(step)
                    if step.is_running() && step.record.details.request.command_id.is_none() =>
                {
                    self.abandon(n)
                }
                step => step.into_iter().for_each(|step| step.progress = Progress::Settled),
            }
        }
        self.restart(None);
        self.captures.failed += 1;
    }

    /// Returns the steps whose commands are to be followed.
    pub(super) fn load(&mut self, recent: RecentSteps) -> Vec<u64> {
        self.last_n = self.last_n.max(recent.last_n);
        self.basis.iter_mut().for_each(|basis| basis.last_n = self.last_n);
        self.newest = recent.steps.iter().map(|record| record.n).max();
        let mut followed = Vec::new();
        for record in recent.steps {
            let (n, details) = (record.n, &record.details);
            let (has_ended, is_command) =
                (details.ended_at.is_some(), details.request.command_id.is_some());
            let progress = if has_ended { Progress::Settled } else { Progress::Followed };
            self.steps.insert(n, Tracked { record, progress, revision: 0, saved_revision: 0 });
            match (has_ended, is_command) {
                (false, true) => followed.push(n),
                (false, false) => self.abandon(n),
                (true, _) => {}
            }
        }
        followed
    }

    /// `None` if it cannot be recorded.
    pub(super) fn begin(
        &mut self,
        request: NewStep,
        generation: u32,
        before: Option<CheckpointId>,
    ) -> Option<u64> {
        let n = self.last_n + 1;
        self.launched_at = None;
        if self.open_group().is_none() {
            // What they left can no longer be told from what this step does.
            self.advance(&[Progress::AwaitsCapture, Progress::InCapture], Progress::Settled);
            let until = Instant::now() + SHARING_TIME;
            self.group = Some(Group { before: before.clone(), first_n: n, until });
        }
        if self.steps.len() >= UNSAVED_STEPS {
            self.miss_a_step();
            return None;
        }
        self.alone = (!self.steps.values().any(Tracked::is_running)).then_some(n);
        (self.last_n, self.newest, self.is_quiet) = (n, Some(n), false);
        let details = StepDetails {
            request,
            started_at: Timestamp::now(),
            ended_at: None,
            exit_code: None,
            timed_out: false,
            changed: false,
            outside: Vec::new(),
            outside_truncated: false,
        };
        let (id, output) = (StepId::generate(), String::new());
        let record =
            StepRecord { id, n, generation, before, after: None, is_change: true, details, output };
        let progress = Progress::Open;
        self.steps.insert(n, Tracked { record, progress, revision: 1, saved_revision: 0 });
        Some(n)
    }

    pub(super) fn miss_a_step(&mut self) {
        (self.is_dirty, self.is_quiet, self.alone) = (true, false, None);
    }

    pub(super) fn follow(&mut self, n: u64) {
        self.steps.entry(n).and_modify(|step| step.progress = Progress::Followed);
    }

    pub(super) fn command_of(&self, n: u64) -> Option<String> {
        self.steps.get(&n)?.record.details.request.command_id.clone()
    }

    pub(super) fn followed(&self) -> impl Iterator<Item = u64> {
        self.steps.iter().filter(|(_, step)| step.progress == Progress::Followed).map(|(n, _)| *n)
    }

    pub(super) fn end(&mut self, n: u64, mut ending: Ending) {
        let Some(step) = self.steps.get_mut(&n) else { return };
        let activity = ending.activity.as_ref();
        let changes_memory =
            ending.left_processes || step.record.details.request.kind == StepKind::Code;
        let is_unsaved = changes_memory || activity.map_or(ending.changed, |it| it.unsaved);
        self.is_dirty |= is_unsaved;
        self.is_quiet = self.alone == Some(n) && activity.is_some_and(|it| !it.has_processes);

        let record = step.edit();
        record.is_change = ending.changed || changes_memory;
        ending.output.truncate(ending.output.floor_char_boundary(STEP_OUTPUT_BYTES));
        record.output = ending.output;
        let details = &mut record.details;
        (details.ended_at, details.exit_code) = (Some(Timestamp::now()), ending.exit_code);
        (details.timed_out, details.changed) = (ending.timed_out, ending.changed);
        step.progress = if !(step.record.is_change && self.keeps_states) {
            Progress::Settled
        } else if is_unsaved {
            Progress::AwaitsCapture
        } else if self.capture == Some(CaptureStage::Stopping) {
            Progress::InCapture
        } else {
            // A capture while it ran has all that it did.
            step.record.after = self.basis.as_ref().map(|basis| basis.checkpoint.clone());
            Progress::Settled
        };
    }

    /// Ends a step of which no more will be known. It may have changed anything.
    pub(super) fn abandon(&mut self, n: u64) {
        if let Some(step) = self.steps.get_mut(&n) {
            let details = &mut step.edit().details;
            (details.ended_at, details.changed) = (Some(Timestamp::now()), true);
            step.progress = Progress::Settled;
        }
    }

    /// Lays it to the newest step that runs, or else to the newest. False if that is no news.
    pub(super) fn note_outside(&mut self, outside: &Outside) -> bool {
        let running = self.steps.iter().rfind(|(_, step)| step.is_running()).map(|(n, _)| *n);
        let Some(step) = running.or(self.newest).and_then(|n| self.steps.get_mut(&n)) else {
            return false;
        };
        let StepDetails { outside: noted, outside_truncated, .. } = &step.record.details;
        match noted.iter().position(|(known, _)| known == outside) {
            Some(at) if noted[at].1 == self.last_n => return false,
            Some(at) => step.edit().details.outside[at].1 = self.last_n,
            None if *outside_truncated => return false,
            None if noted.len() == STEP_OUTSIDE_ENTRIES => {
                step.edit().details.outside_truncated = true
            }
            None => step.edit().details.outside.push((outside.clone(), self.last_n)),
        }
        true
    }

    fn advance(&mut self, from: &[Progress], to: Progress) {
        let steps = self.steps.values_mut().filter(|step| from.contains(&step.progress));
        steps.for_each(|step| step.progress = to);
    }
}

/// Checkpoints.
impl State {
    fn open_group(&self) -> Option<&Group> {
        self.group.as_ref().filter(|group| {
            let mut members = self.steps.range(group.first_n..);
            Instant::now() < group.until && members.any(|(_, step)| step.progress == Progress::Open)
        })
    }

    /// The basis, unless it is known to lack something.
    fn current_basis(&self) -> Option<&CheckpointId> {
        let has_every_job = |basis: &&Basis| self.followed().all(|n| n <= basis.last_n);
        Some(&self.basis.as_ref().filter(has_every_job).filter(|_| !self.is_dirty)?.checkpoint)
    }

    /// The state before a step that has waited since `captures`, if that needs no word from the
    /// guest. The inner `None` says that it cannot be had.
    pub(super) fn known_before(
        &self,
        captures: CaptureCounts,
        may_be_quiet: bool,
    ) -> Option<Option<CheckpointId>> {
        if let Some(group) = self.open_group() {
            return Some(group.before.clone());
        } else if self.captures.failed != captures.failed {
            return Some(None);
        }
        let is_fresh = self.launched_at.is_some_and(|at| at.elapsed() < FRESH_TIME);
        let is_current = self.captures != captures || ((self.is_quiet || is_fresh) && may_be_quiet);
        self.current_basis().filter(|_| is_current).cloned().map(Some)
    }

    /// Given the guest's word, returns the state before a step, or else asks for a capture.
    pub(super) fn before_or_request(&mut self, is_unsaved: bool) -> Option<CheckpointId> {
        if self.open_group().is_some() {
            return None;
        }
        let before = self.current_basis().filter(|_| !is_unsaved).cloned();
        self.is_capture_requested = before.is_none();
        before
    }

    pub(super) fn wants_capture(&self) -> bool {
        let is_awaited = self.steps.values().any(|step| step.progress == Progress::AwaitsCapture);
        self.is_capture_requested || (is_awaited && self.open_group().is_none())
    }

    /// Whether no capture is due whose instant a step must wait for.
    pub(super) fn is_steady(&self) -> bool {
        self.capture != Some(CaptureStage::Stopping) && !self.wants_capture()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.capture.is_none() && !self.wants_capture()
    }

    pub(super) fn capture_begins(&mut self) {
        (self.capture, self.is_capture_requested, self.is_dirty) =
            (Some(CaptureStage::Stopping), false, false);
        self.advance(&[Progress::AwaitsCapture], Progress::InCapture);
    }

    /// Returns the `n` of the first step that the checkpoint lacks.
    pub(super) fn capture_stopped(&mut self, checkpoint: &CheckpointId, has_memory: bool) -> u64 {
        let basis = Basis { checkpoint: checkpoint.clone(), last_n: self.last_n };
        (self.basis, self.capture) = (has_memory.then_some(basis), Some(CaptureStage::Storing));
        self.captures.stopped += 1;
        for step in self.steps.values_mut().filter(|step| step.progress == Progress::InCapture) {
            step.edit().after = Some(checkpoint.clone());
            step.progress = Progress::Settled;
        }
        self.last_n + 1
    }

    pub(super) fn capture_ended(&mut self, is_stored: bool) {
        self.capture = None;
        if !is_stored {
            (self.basis, self.is_capture_requested) = (None, false);
            self.captures.failed += 1;
            self.advance(&[Progress::AwaitsCapture, Progress::InCapture], Progress::Settled);
        }
    }
}

/// Saving.
impl State {
    /// With the revision of each.
    pub(super) fn unsaved(&self) -> impl Iterator<Item = (&StepRecord, u64)> {
        let unsaved = self.steps.values().filter(|step| step.saved_revision < step.revision);
        unsaved.map(|step| (&step.record, step.revision))
    }

    /// A command's end is left out: the agent can give it again if the server dies first.
    pub(super) fn is_safe(&self, n: u64) -> bool {
        self.steps.get(&n).is_none_or(|step| match step.record.details.request.kind {
            StepKind::Command => step.saved_revision > 0 || step.revision == 0,
            StepKind::Code | StepKind::File => step.saved_revision == step.revision,
        })
    }

    pub(super) fn note_saved(&mut self, revisions: &[(u64, u64)]) {
        for (n, revision) in revisions {
            self.steps.entry(*n).and_modify(|step| step.saved_revision = *revision);
        }
        self.steps.retain(|n, step| {
            step.progress != Progress::Settled
                || step.saved_revision < step.revision
                || self.newest == Some(*n)
        });
    }
}

#[cfg(test)]
mod tests;
