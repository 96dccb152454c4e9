//! Drives real tasks with random concurrent requests, while machines and the record store fail,
//! VMMs are killed, and the server dies between any two steps.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use warren_gateway::{Authority, Config, Gateway};
use warren_model::{Code, OnCrash, Policy, ProjectId, SandboxId, SandboxSettings, Size};
use warren_node_api::lifecycle::Phase;
use warren_node_api::{
    CommandDefaults, Contents, Purge, Record, Request, SandboxState, Submission, Waking,
};

use crate::Node;
use crate::simulation::World;

const SANDBOXES: [&str; 2] = ["a", "b"];
/// Only a task that is stuck takes this long.
const STUCK: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
enum Step {
    Ask(&'static str, Request),
    KillVmm(usize),
    Wait(usize),
}

/// One server's life.
#[derive(Clone, Debug)]
struct Run {
    failure_percent: u64,
    steps: Vec<Step>,
    /// Whether the server dies at the end, without waiting for any answer.
    dies: bool,
}

fn step() -> impl Strategy<Value = Step> {
    let contents = Contents::DiskAndMemory;
    let rollback = |keep| Request::Rollback { checkpoint: "template".into(), keep };
    let request = prop_oneof![
        30 => proptest::sample::select(vec![
            Request::Pause(contents),
            Request::Resume { contents, size: None },
            Request::Resume { contents: Contents::DiskOnly, size: None },
            Request::Checkpoint { label: Default::default(), contents },
            Request::Fork,
            rollback(Some(contents)),
            rollback(None),
            Request::Access(Waking::Allowed),
            Request::Access(Waking::Never),
            Request::Refresh,
            Request::Preempt,
            Request::Evict,
        ]),
        1 => Just(Request::Delete(Purge::All)),
    ];
    prop_oneof![
        6 => (proptest::sample::select(&SANDBOXES[..]), request).prop_map(|(id, request)| Step::Ask(id, request)),
        1 => any::<usize>().prop_map(Step::KillVmm),
        4 => (0..25usize).prop_map(Step::Wait),
    ]
}

fn run() -> impl Strategy<Value = Run> {
    (prop_oneof![Just(0), 0..40u64], proptest::collection::vec(step(), 0..16), any::<bool>())
        .prop_map(|(failure_percent, steps, dies)| Run { failure_percent, steps, dies })
}

fn new_record() -> Record {
    Record {
        state: SandboxState::new("template".into(), Size::default(), Timestamp::now()),
        revision: 0,
        settings: SandboxSettings::default(),
        timeout_set_at: Timestamp::now(),
        defaults: CommandDefaults::default(),
        volumes: Vec::new(),
        network: Policy::default(),
        project: ProjectId::default(),
        ceilings: Default::default(),
        is_saving_unwanted: false,
    }
}

/// Starts a server as control does. When `work` returns, the server dies with all its tasks.
fn with_server(world: &World, work: impl AsyncFnOnce(Arc<Node>)) {
    world.facts().failure_percent = 0;
    let serving = async {
        let authority = Authority::generate().unwrap();
        let gateway =
            Gateway::new(Config { authority, allow_internal: vec![], proxy: None, roots: vec![] });
        let node = Node::new(Arc::new(world.clone()), Arc::new(world.clone()), gateway);
        let mut known: Vec<_> = world
            .facts()
            .records
            .iter()
            .flat_map(|(id, record)| {
                let vms = record.state.vms().cloned().map(Some).chain([None]);
                vms.map(|vm| (id.clone(), vm))
            })
            .collect();
        known.sort();
        node.reconcile(known).await.await;
        work(node).await;
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        tokio::time::timeout(STUCK, serving).await.expect("a request was never answered")
    });
}

/// Each sandbox's generation and work, as a user last saw them.
type Seen = HashMap<&'static str, (u32, u64)>;

/// With failures off, checks that every sandbox is in a stable phase, has leaked no VM, and can be
/// resumed. It must have all its work unless its generation has risen.
async fn check_settled(world: &World, node: &Arc<Node>, seen: &mut Seen) {
    world.facts().failure_percent = 0;
    let mut in_use = BTreeSet::new();
    for id in SANDBOXES {
        let state = match node.submit(&id.into(), Request::Refresh.into()).await {
            Err(error) if error.code == Code::SandboxNotFound => continue,
            state => state.unwrap(),
        };
        assert_eq!(world.facts().records[id].state, state);
        assert!(
            state.kept_checkpoint.iter().all(|kept| world.facts().checkpoints.contains_key(kept)),
            "the state that a rollback left was not saved"
        );
        assert!(
            matches!(state.phase, Phase::Running { .. } | Phase::Paused(_) | Phase::Failed { .. }),
            "{state:?}"
        );

        let resume = Request::Resume { contents: Contents::DiskAndMemory, size: None };
        let state = node.submit(&id.into(), resume.into()).await.unwrap();
        assert_eq!(
            node.guest(&id.into(), Waking::Never, None).await.unwrap().generation(),
            state.generation
        );
        let mut facts = world.facts();
        let vm = facts.vms.get_mut(state.phase.vm().unwrap()).unwrap();
        assert!(!vm.stopped && !vm.dead.is_cancelled());
        if let Some(&(generation, work)) = seen.get(id) {
            assert!(
                state.generation > generation || (state.generation, vm.work) == (generation, work),
                "work was lost unnoticed"
            );
        }
        vm.work += 1;
        seen.insert(id, (state.generation, vm.work));
        in_use.extend(state.phase.vm().cloned());
    }
    assert_eq!(world.facts().vms.keys().cloned().collect::<BTreeSet<_>>(), in_use);
}

async fn play(world: &World, node: &Arc<Node>, run: &Run, number: usize) {
    world.facts().failure_percent = run.failure_percent;
    let mut asked = Vec::new();
    for (index, step) in run.steps.iter().enumerate() {
        match step {
            Step::Ask(id, request) => {
                let operation = format!("{number}.{index}");
                let outcome = node.submit(
                    &(*id).into(),
                    Submission {
                        operation: Some(operation.clone().into()),
                        ..request.clone().into()
                    },
                );
                asked.push(async move { (operation, request, outcome.await) });
            }
            Step::KillVmm(which) => {
                let vms = &world.facts().vms;
                vms.values().nth(which % vms.len().max(1)).inspect(|vm| vm.dead.cancel());
            }
            Step::Wait(turns) => {
                for _ in 0..*turns {
                    tokio::task::yield_now().await;
                }
            }
        }
    }
    if run.dies {
        return;
    }
    for (operation, request, outcome) in join_all(asked).await {
        let completed = world.facts().completed.contains(operation.as_str());
        let never_a_no_op = matches!(
            request,
            Request::Checkpoint { .. } | Request::Rollback { .. } | Request::Delete(_)
        );
        match outcome {
            Ok(_) => assert!(completed || !never_a_no_op, "{request:?} succeeded off the record"),
            Err(error) => {
                assert!(!completed && error.code != Code::Internal, "{request:?}: {error}")
            }
        }
    }
}

#[test]
fn a_crash_keeps_the_work_unless_the_sandbox_asks_to_be_rewound() {
    for (on_crash, kept) in [(OnCrash::Reboot, 7), (OnCrash::Rewind, 0)] {
        let world = World::default();
        world.facts().checkpoints.insert("template".into(), 0);
        with_server(&world, async |node| {
            let settings = SandboxSettings { on_crash, ..SandboxSettings::default() };
            world.facts().records.insert("a".into(), Record { settings, ..new_record() });
            node.submit(&"a".into(), Request::Start.into()).await.unwrap();
            for vm in world.facts().vms.values_mut() {
                vm.work = 7;
                vm.dead.cancel();
            }
            let recovered = node.submit(&"a".into(), Request::Refresh.into()).await.unwrap();
            assert_eq!(world.facts().vms[recovered.phase.vm().unwrap()].work, kept);
            assert_eq!(
                node.guest(&"a".into(), Waking::Never, None).await.unwrap().notice(),
                recovered.reason
            );
        });
    }
}

#[test]
fn a_forks_copies_are_stored_in_one_commit() {
    let world = World::default();
    world.facts().checkpoints.insert("template".into(), 0);
    with_server(&world, async |node| {
        let ids = Vec::from_iter((0..20).map(|number| SandboxId::from(number.to_string())));
        world.facts().records.extend(ids.iter().map(|id| (id.clone(), new_record())));
        let started = join_all(ids.iter().map(|id| node.submit(id, Request::Start.into()))).await;
        assert!(started.iter().all(|state| state.as_ref().unwrap().phase.vm().is_some()));
        assert_eq!(world.facts().commits, 1);
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_sandbox_gets_stuck_or_loses_work_unnoticed_and_delete_always_ends_it(seed: u64, runs in proptest::collection::vec(run(), 1..5)) {
        let (world, mut seen) = (World::default(), Seen::new());
        world.facts().seed = seed;
        world.facts().checkpoints.insert("template".into(), 0);
        with_server(&world, async |node| {
            for id in SANDBOXES {
                world.facts().records.insert(id.into(), new_record());
                node.submit(&id.into(), Request::Start.into()).await.unwrap();
            }
        });

        for (number, run) in runs.iter().enumerate() {
            with_server(&world, async |node| {
                check_settled(&world, &node, &mut seen).await;
                play(&world, &node, run, number).await;
                if !run.dies {
                    check_settled(&world, &node, &mut seen).await;
                }
            });
        }

        with_server(&world, async |node| {
            // From whatever state one more bad run leaves.
            play(&world, &node, &Run { dies: true, ..runs[0].clone() }, runs.len()).await;
            world.facts().failure_percent = 0;
            for id in SANDBOXES {
                let deleted = node.submit(&id.into(), Request::Delete(Purge::All).into()).await;
                assert!(deleted.is_ok() || deleted.is_err_and(|error| error.code == Code::SandboxNotFound));
            }
        });
        let facts = world.facts();
        prop_assert!(facts.records.is_empty() && facts.vms.is_empty());
    }
}
