//! Drives the transition function against a model of a node, in which a VM's whole state is one
//! number: the work that it has done.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use warren_model::{Code, OnCrash, OnTimeout, Result, SandboxSettings, Size, VmId};

use super::*;
use crate::{Contents, Request, Waking};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Succeeds,
    Fails(Code),
    /// The server dies halfway through the effect.
    ServerDies,
    NodeIsLost,
    VmDies,
}

#[derive(Clone, Debug)]
enum Step {
    Work,
    Input(Input, Fate),
    Crash { is_disk_saved: bool, recent_crashes: usize, launch: Fate },
    LoseNode,
    SaveLeftBehind(Kept),
}

struct Model {
    state: SandboxState,
    settings: SandboxSettings,
    /// The work in each VM and checkpoint.
    work: HashMap<String, u32>,
    /// The highest generation that any request has seen, and the work that it saw then.
    seen: (u32, u32),
    is_deleted: bool,
    now: Timestamp,
}

impl Model {
    fn new(settings: SandboxSettings) -> Self {
        let state = SandboxState::new("template".into(), Size::default(), Timestamp::UNIX_EPOCH);
        let work = HashMap::from([("template".into(), 0)]);
        let mut model = Self {
            state,
            settings,
            work,
            seen: (1, 0),
            is_deleted: false,
            now: Timestamp::UNIX_EPOCH,
        };
        model.apply(Input::Request(Request::Start), Fate::Succeeds).unwrap();
        model
    }

    fn present_work(&self) -> u32 {
        self.work[self.state.phase.vm().map_or(self.state.checkpoint.as_str(), VmId::as_str)]
    }

    fn make<Id: From<String>>(&mut self, work: u32) -> Id {
        let id = self.work.len().to_string();
        self.work.insert(id.clone(), work);
        id.into()
    }

    fn report(&mut self, input: Input) {
        self.apply(input, Fate::Succeeds).unwrap();
    }

    fn apply(&mut self, input: Input, fate: Fate) -> Result<()> {
        let before = self.state.clone();
        self.now += SignedDuration::from_hours(1);
        let may_end_saving = matches!(input, Input::LeftBehindSaved(_) | Input::NodeLost { .. });
        let (state, effect) = next(&before, input, &self.settings, self.now)
            .inspect_err(|error| assert_ne!(error.code, Code::Internal, "{error}"))?;
        assert!(state.generation >= before.generation);
        let has_just_paused =
            state.phase.retention_is_running() && !before.phase.retention_is_running();
        assert!(!has_just_paused || state.since == self.now, "some of its retention is spent");
        assert!(
            may_end_saving || before.saving.is_none() || state.saving == before.saving,
            "the state that a rollback left was forgotten"
        );
        self.state = state;
        let Some(effect) = effect else { return Ok(()) };
        if matches!(effect, Effect::Launch(_)) {
            assert_eq!(before.phase.vm(), None, "a second VM was launched");
        }
        match fate {
            Fate::Succeeds => self.carry_out(effect),
            Fate::Fails(code) => {
                self.state = before;
                return Err(code.because("injected"));
            }
            Fate::VmDies if self.state.phase.vm().is_some() => self.crash(true, 1, Fate::Succeeds),
            Fate::ServerDies if self.state.phase.vm().is_some() => self.report(Input::Adopted),
            Fate::ServerDies | Fate::VmDies => self.report(Input::Request(Request::Reconcile)),
            Fate::NodeIsLost => self.lose_node(),
        }
        Ok(())
    }

    fn carry_out(&mut self, effect: Effect) {
        let (work, size) = (self.present_work(), Size::default());
        let outcome = match effect {
            Effect::Launch(plan) => {
                Input::Launched { vm: self.make(self.work[plan.checkpoint.as_str()]), plan, size }
            }
            Effect::Pause(plan) => Input::Paused { plan, checkpoint: self.make(work) },
            Effect::Checkpoint { .. } | Effect::CheckpointForFork => {
                Input::Checkpointed(self.make(work))
            }
            Effect::Switch { checkpoint, keep } => {
                let vm = self.make(self.work[checkpoint.as_str()]);
                let kept = keep.map(|contents| (self.make(work), contents));
                Input::Switched { checkpoint, vm, size, kept }
            }
            Effect::Delete(_) => return self.is_deleted = true,
            Effect::CopyCheckpoint { .. } | Effect::ReadSettings | Effect::Notify(_) => return,
        };
        self.report(outcome);
    }

    fn crash(&mut self, is_disk_saved: bool, recent_crashes: usize, launch: Fate) {
        let (why, work) = (String::from("it crashed"), self.present_work());
        if !is_disk_saved {
            self.report(Input::DiskNotSaved { why, error: Code::HostDiskFull.because("injected") });
            return assert_eq!(self.present_work(), work, "an unsaved disk was let go");
        }
        let running_since =
            matches!(self.state.phase, Phase::Running { .. }).then_some(self.state.since);
        let has_changed = work != self.work[self.state.checkpoint.as_str()];
        let disk = Some(CrashedDisk { checkpoint: self.make(work), has_changed });
        self.report(Input::DiskSaved {
            why: why.clone(),
            disk,
            taken_at: None,
            recent_crashes,
            is_damaged: false,
        });
        match self.settings.on_crash {
            OnCrash::Reboot => assert_eq!(self.present_work(), work, "a reboot lost files"),
            OnCrash::Rewind => {
                assert_eq!(self.work[self.state.kept_checkpoint.as_deref().unwrap()], work)
            }
        }
        let recover = Input::Recover { why: why.clone(), contents: Contents::DiskAndMemory };
        if let Err(error) = self.apply(recover, launch) {
            let is_shortage = error.code != Code::VmFailed;
            self.report(Input::RecoveryFailed { why, error });
            assert_eq!(matches!(self.state.phase, Phase::Paused(_)), is_shortage);
        } else if matches!(self.state.phase, Phase::Running { .. }) {
            assert!(
                running_since.is_none_or(|it| it == self.state.since),
                "its timeout began anew"
            );
        }
    }

    fn lose_node(&mut self) {
        let was_running = matches!(self.state.phase, Phase::Running { .. });
        self.report(Input::NodeLost {
            node: "node".into(),
            checkpoint: "template".into(),
            taken_at: None,
        });
        assert!(self.state.phase.is_moving() || !was_running, "it would not run again by itself");
    }

    fn play(&mut self, step: Step) {
        match (step, self.state.phase.clone()) {
            (Step::Work, Phase::Running { vm }) => {
                self.work.entry(vm.to_string()).and_modify(|work| *work += 1);
                self.seen.1 += 1;
            }
            (Step::Input(input, fate), phase) => {
                let is_timer = matches!(input, Input::Expired);
                let _ = self.apply(input, fate);
                let was_chosen = phase.pause().kind == PauseKind::Ordinary;
                assert!(was_chosen || !(is_timer && self.is_deleted), "a timer deleted it");
            }
            (Step::Crash { is_disk_saved, recent_crashes, launch }, phase)
                if phase.vm().is_some() =>
            {
                self.crash(is_disk_saved, recent_crashes, launch);
            }
            (Step::LoseNode, _) => self.lose_node(),
            (Step::SaveLeftBehind(kept), _) => {
                if let Some(Saving { vm, checkpoint, .. }) = &self.state.saving {
                    assert_eq!(self.work[vm.as_str()], self.work[checkpoint.as_str()]);
                }
                self.report(Input::LeftBehindSaved(kept));
            }
            _ => {}
        }
    }

    fn check(&mut self) {
        let (phase, now) = (&self.state.phase, (self.state.generation, self.present_work()));
        let is_settled = !matches!(phase, Phase::Starting(_) | Phase::Pausing { .. });
        assert!(is_settled, "it is stuck in {phase:?}");
        assert!(
            now == self.seen || now.0 > self.seen.0,
            "work changed unnoticed: {:?} to {now:?}",
            self.seen
        );
        self.seen = now;
    }
}

fn fate() -> impl Strategy<Value = Fate> {
    let failures = vec![
        Fate::Fails(Code::NoCapacity),
        Fate::Fails(Code::NodeUnavailable),
        Fate::Fails(Code::VmFailed),
        Fate::ServerDies,
        Fate::NodeIsLost,
        Fate::VmDies,
    ];
    prop_oneof![2 => Just(Fate::Succeeds), 1 => select(failures)]
}

fn step() -> impl Strategy<Value = Step> {
    let contents = Contents::DiskAndMemory;
    let rollback = |keep| Request::Rollback { checkpoint: "template".into(), keep };
    let requests = [
        Request::Start,
        Request::Pause(contents),
        Request::Resume { contents, size: None },
        Request::Resume { contents: Contents::DiskOnly, size: None },
        Request::Checkpoint { label: Default::default(), contents },
        Request::Fork,
        rollback(Some(contents)),
        rollback(None),
        Request::Access(Waking::Allowed),
        Request::Access(Waking::Never),
        Request::Reconcile,
        Request::Shutdown,
        Request::Evict,
        Request::Preempt,
    ];
    let others =
        [Input::ResumeIfMoving, Input::Expired, Input::Idle, Input::OverQuota, Input::UnsafeVmm];
    let inputs = Vec::from_iter(requests.map(Input::Request).into_iter().chain(others));
    prop_oneof![
        4 => Just(Step::Work),
        12 => (select(inputs), fate()).prop_map(|(input, fate)| Step::Input(input, fate)),
        2 => (any::<bool>(), 1..=CRASH_LIMIT, fate()).prop_map(|(is_disk_saved, recent_crashes, launch)| {
            Step::Crash { is_disk_saved, recent_crashes, launch }
        }),
        1 => Just(Step::LoseNode),
        2 => select(vec![Kept::Whole, Kept::DiskOnly, Kept::Nothing]).prop_map(Step::SaveLeftBehind),
    ]
}

fn settings() -> impl Strategy<Value = SandboxSettings> {
    let on_timeout =
        select(vec![OnTimeout::Pause, OnTimeout::PauseWithoutMemory, OnTimeout::Delete]);
    (any::<bool>(), select(vec![OnCrash::Reboot, OnCrash::Rewind]), on_timeout).prop_map(
        |(auto_resume, on_crash, on_timeout)| SandboxSettings {
            auto_resume,
            on_crash,
            on_timeout,
            ..SandboxSettings::default()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_sandbox_gets_stuck_or_loses_work_unnoticed(settings in settings(), steps in proptest::collection::vec(step(), 0..40)) {
        let mut model = Model::new(settings);
        for step in steps {
            model.play(step);
            if model.is_deleted {
                return Ok(());
            }
            model.check();
        }
        if model.state.phase.vm().is_some() {
            model.crash(true, 1, Fate::Succeeds);
        }
        model.report(Input::Request(Request::Resume { contents: Contents::DiskAndMemory, size: None }));
        prop_assert!(matches!(model.state.phase, Phase::Running { .. }), "it did not resume");
    }
}
