//! New sandboxes. A create and a fork are the same work: store the sandboxes, have a checkpoint
//! made for them if there is none yet, and start them from it, all or none.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use jiff::Timestamp;
use warren_model::limits::{self, check_range};
use warren_model::{
    Actor, CheckpointId, Code, CreateSandbox, Error, EventType, ForkSandbox, Forked, Operation,
    OperationKind, Options, Outcome, Policy, Result, SandboxId, SandboxSettings, Size, State,
};
use warren_node_api::{NodeApi, Record, Request, SandboxState, Submission};

use super::{Sandboxes, queue_time};
use crate::db::{Sql, Transaction};
use crate::fleet::choice::{ChosenNode, PlacementRequest};
use crate::fleet::intent::Intent;
use crate::operations::{is_in_doubt, undo_launch};
use crate::policy::summary;
use crate::tables::announced::Announced;
use crate::tables::checkpoints::Source;
use crate::tables::events::NewEvent;
use crate::tables::operations::OperationRow;
use crate::tables::sandbox_row::SandboxRow;
use crate::tables::template_version::Version;
use crate::tables::{boots, history, quotas, sandboxes, storage, templates};
use crate::{BASE, Caller, Selected, policy};

enum Asked {
    Create(Box<Caller>, CreateSandbox),
    Fork(Box<Selected>, ForkSandbox),
}

/// A template that holds only a disk, with its booted checkpoint for each kind of node.
type Unbooted = (Version, HashMap<String, CheckpointId>);

struct Plan {
    new: Vec<SandboxRow>,
    places: Vec<ChosenNode>,
    preparation: Preparation,
}

/// What must happen before the new sandboxes can start.
enum Preparation {
    None,
    /// `booted` is the template's booted checkpoint, if it has one already.
    Boot {
        version: Box<Version>,
        size: Size,
        place: ChosenNode,
        booted: Option<CheckpointId>,
    },
    Capture {
        parent: SandboxId,
        submission: Submission,
    },
}

impl Source {
    fn check_size(&self, size: Size) -> Result<Size> {
        if self.has_memory && size != self.size {
            return Err(Code::InvalidRequest.because("a checkpoint with memory fixes the size; leave out `vcpus`, `memory_mib` and `disk_mib`"));
        }
        size.check_holds(self.size).map(|()| size)
    }
}

impl Sandboxes {
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        create: CreateSandbox,
    ) -> Result<Operation> {
        let id = SandboxId::generate();
        let row = OperationRow::new(OperationKind::Create, caller, &id);
        self.create_all(row, create.queue_s, Asked::Create(caller.clone().into(), create)).await
    }

    pub async fn fork(self: &Arc<Self>, parent: &Selected, fork: ForkSandbox) -> Result<Operation> {
        let row = OperationRow::new(OperationKind::Fork, &parent.caller, parent.id());
        self.create_all(row, fork.queue_s, Asked::Fork(parent.clone().into(), fork)).await
    }

    async fn source_of(
        &self,
        caller: &Caller,
        create: &CreateSandbox,
    ) -> Result<(Source, PlacementRequest, Option<Unbooted>)> {
        let resized = |size: Size| size.with(create.vcpus, create.memory_mib, create.disk_mib);
        let checkpoint = match (&create.template, &create.checkpoint) {
            (Some(_), Some(_)) => {
                return Err(
                    Code::InvalidRequest.because("give `template` or `checkpoint`, not both")
                );
            }
            (None, Some(name)) => {
                Some(self.db.saved_checkpoint(caller.checkpoints(), name).await?.1)
            }
            (_, None) => None,
        };
        let mut db = self.db.read().await?;
        Ok(match checkpoint {
            Some(source) => {
                let size = source.check_size(resized(source.size)?)?;
                (Source { size, ..source }, PlacementRequest::default(), None)
            }
            None => {
                let name = create.template.as_deref().unwrap_or(BASE);
                let version = templates::find(&mut db, caller.templates(), name).await?;
                let saved = version.source();
                let size = saved.check_size(resized(version.spec.size)?)?;
                let boots = boots::find(&mut db, &version, size).await?;
                let placement = PlacementRequest {
                    reads: boots.values().cloned().collect(),
                    ..PlacementRequest::default()
                };
                let unbooted = (!saved.has_memory).then_some((version, boots));
                (Source { size, ..saved }, placement, unbooted)
            }
        })
    }

    async fn memory_mib(&self, asked: &Asked) -> Result<u64> {
        let (size, count) = match asked {
            Asked::Create(caller, create) => (self.source_of(caller, create).await?.0.size, 1),
            Asked::Fork(parent, fork) => (parent.row.record.state.size, fork.count.unwrap_or(1)),
        };
        Ok(u64::from(size.memory_mib) * u64::from(count))
    }

    async fn plan_create(
        self: &Arc<Self>,
        caller: &Caller,
        create: CreateSandbox,
        id: &SandboxId,
    ) -> Result<Plan> {
        let volumes =
            self.volumes.resolve(caller, create.volumes.clone().unwrap_or_default()).await?;
        let template = create.template.as_deref().unwrap_or(BASE);
        self.templates.ensure_built_in(&caller.project, template).await?;
        let (source, placement, unbooted) = self.source_of(caller, &create).await?;
        let size = source.size;
        let place = self
            .fleet
            .place(&PlacementRequest {
                size: Some(size),
                loads: Some(source.id.clone()),
                ..placement
            })
            .await?;
        let (source, preparation) = match unbooted {
            None => (source, Preparation::None),
            Some((version, mut boots)) => {
                let booted = boots.remove(&place.fingerprint);
                let source = Source { id: booted.clone().unwrap_or(source.id), ..source };
                (
                    source,
                    Preparation::Boot {
                        version: version.into(),
                        size,
                        place: place.clone(),
                        booted,
                    },
                )
            }
        };
        let mut sandbox =
            new_sandbox(caller, source, SandboxSettings::default(), BTreeMap::new(), &place);
        sandbox.apply(&create.options())?;
        sandbox.record.network =
            policy::check(create.network.unwrap_or_default())?.policy().clone();
        (sandbox.id, sandbox.record.volumes) = (id.clone(), volumes);
        Ok(Plan { new: vec![sandbox], places: vec![place], preparation })
    }

    async fn plan_fork(&self, parent: &Selected, fork: ForkSandbox) -> Result<Plan> {
        check_range("count", fork.count, limits::FORK_COUNT)?;
        let count = fork.count.unwrap_or(1);
        let SandboxRow { record, metadata, template, .. } = &parent.row;
        let earlier = match (&fork.checkpoint, fork.before) {
            (Some(_), Some(_)) => {
                return Err(Code::InvalidRequest.because("give `checkpoint` or `before`, not both"));
            }
            (Some(checkpoint), None) => Some(self.checkpoint_in_tree(parent, checkpoint).await?),
            (None, Some(n)) => {
                Some(self.state_before(parent, &self.settled_step(parent, n).await?).await?)
            }
            (None, None) => None,
        };
        let will_capture = earlier.is_none() && record.state.phase.vm().is_some();
        let (id, size, preparation) = match earlier {
            Some(source) => (source.id, source.size, Preparation::None),
            None => {
                let capture = Preparation::Capture {
                    parent: parent.id().clone(),
                    submission: parent.submission(Request::Fork),
                };
                (record.state.checkpoint.clone(), record.state.size, capture)
            }
        };
        let beside = will_capture.then(|| parent.row.node.clone());
        let placement = PlacementRequest {
            size: Some(size),
            loads: Some(id.clone()),
            beside,
            ..PlacementRequest::default()
        };
        let source = Source {
            id,
            size,
            has_memory: true,
            is_saving: false,
            template: template.clone(),
            defaults: record.defaults.clone(),
        };

        let options = fork.options();
        let rules = policy::check(fork.network.unwrap_or_else(|| record.network.clone()))?;
        let volumes = match fork.volumes {
            Some(mounts) => self.volumes.resolve(&parent.caller, mounts).await?,
            None => record.volumes.clone(),
        };
        let places = self.fleet.place_many(&placement, count as usize).await?;
        let copies = places.iter().zip(1..).map(|(place, number): (_, u32)| {
            let mut copy = new_sandbox(
                &parent.caller,
                source.clone(),
                record.settings,
                metadata.clone(),
                place,
            );
            (copy.record.network, copy.record.volumes) = (rules.policy().clone(), volumes.clone());
            let name = options
                .name
                .as_ref()
                .map(|name| if count == 1 { name.clone() } else { format!("{name}-{number}") });
            copy.apply(&Options { name, ..options.clone() }).map(|()| copy)
        });
        Ok(Plan { new: copies.collect::<Result<_>>()?, places, preparation })
    }

    async fn create_all(
        self: &Arc<Self>,
        row: OperationRow,
        queue_s: Option<u32>,
        asked: Asked,
    ) -> Result<Operation> {
        let (this, own_row) = (self.clone(), row.clone());
        let wait =
            match (queue_time(queue_s)?, self.fleet.placing(|| self.reserve(&row, &asked)).await) {
                (Some(wait), Err(Error { code: Code::NoCapacity, .. })) => wait,
                (Some(wait), Ok(_)) if !self.admission.room.is_empty() => wait,
                (_, reserved) => {
                    let (tx, plan) = reserved?;
                    return self
                        .operations
                        .begin(tx, row, move || this.carry_out_plan(own_row, plan))
                        .await;
                }
            };
        // A queued operation's sandboxes are not stored until there is room for them.
        let place = self.admission.room.join(&row.project, self.memory_mib(&asked).await?, wait)?;
        let work = || async move {
            let reserving = place.wait(|| async {
                let (tx, plan) = this.fleet.placing(|| this.reserve(&own_row, &asked)).await?;
                tx.commit().await.sql().map(|()| plan)
            });
            let plan = this
                .tasks
                .stopping
                .run_until_cancelled(reserving)
                .await
                .ok_or_else(Error::stopping)??;
            this.carry_out_plan(own_row, plan).await
        };
        self.operations.begin(self.db.write().await?, row, work).await
    }

    /// Writes the new sandboxes' rows, if the project and the nodes have room for them.
    async fn reserve(
        self: &Arc<Self>,
        row: &OperationRow,
        asked: &Asked,
    ) -> Result<(Transaction, Plan)> {
        let plan = match asked {
            Asked::Create(caller, create) => {
                self.plan_create(caller, create.clone(), &row.operation.sandbox_id).await?
            }
            Asked::Fork(parent, fork) => {
                self.plan_fork(&self.select_again(parent).await?, fork.clone()).await?
            }
        };
        self.db.make_room(&row.project, 0).await?;
        let mut tx = self.db.write().await?;
        let (parent, checkpoint) = match asked {
            Asked::Create(_, create) => (None, create.checkpoint.as_deref()),
            Asked::Fork(parent, fork) => (Some(parent.id().as_str()), fork.checkpoint.as_deref()),
        };
        for sandbox in &plan.new {
            sandboxes::insert(&mut tx, sandbox, &row.operation.id).await?;
            let event =
                NewEvent::about(EventType::SandboxCreated, sandbox).with("forked_from", parent);
            let event = event
                .with("checkpoint", checkpoint)
                .with("network", summary(&sandbox.record.network));
            let volumes = Vec::from_iter(sandbox.record.volumes.iter().map(|it| &*it.mount.name));
            let event = event.with("volumes", (!volumes.is_empty()).then_some(volumes));
            event.record(&mut tx, &Actor::key(row.created_by.as_deref())).await?;
        }
        if let (Asked::Fork(parent, _), Preparation::None, [copy, ..]) =
            (asked, &plan.preparation, &plan.new[..])
        {
            let origin = &copy.record.state.checkpoint;
            history::inherit(&mut tx, parent.id(), &row.operation.id, origin).await?;
        }
        let quotas = quotas::of_project(&mut tx, &row.project).await?;
        quotas::check_sandboxes(&mut tx, &row.project, quotas).await?;
        storage::check(&mut tx, &row.project, quotas).await?;
        quotas::check_memory(&mut tx, &row.project, quotas).await?;
        self.fleet.confirm(&mut tx, &plan.places).await?;
        Ok((tx, plan))
    }

    async fn carry_out_plan(
        self: Arc<Self>,
        row: OperationRow,
        plan: Plan,
    ) -> Result<Option<Outcome>> {
        let ids: Vec<_> = plan.new.into_iter().map(|sandbox| sandbox.id).collect();
        let outcome = self.start_all(&row, &ids, plan.preparation).await;
        // A launch that is in doubt may have succeeded. If it did fail, `Upkeep` deletes its
        // sandboxes.
        if outcome.as_ref().is_err_and(|error| !is_in_doubt(error)) {
            let delete = |id| self.fleet.submit(id, undo_launch());
            join_all(ids.iter().map(delete)).await;
        }
        outcome
    }

    async fn start_all(
        &self,
        row: &OperationRow,
        ids: &[SandboxId],
        preparation: Preparation,
    ) -> Result<Option<Outcome>> {
        let operation = &row.operation;
        let creating = operation.kind == OperationKind::Create;
        let submission = Submission {
            operation: creating.then(|| operation.id.clone()),
            actor: Actor::key(row.created_by.as_deref()),
            ..Request::Start.into()
        };
        let start = async || {
            let starts =
                join_all(ids.iter().map(|id| self.fleet.submit(id, submission.clone()))).await;
            starts.into_iter().collect::<Result<()>>()
        };
        match &preparation {
            Preparation::None => {}
            Preparation::Boot { version, size, place, booted } => {
                if booted.is_some() {
                    match start().await {
                        Err(error) if is_fault_of_memory(&error) => {
                            tracing::warn!(%error, "booting a template again");
                        }
                        started => return started.map(|()| None),
                    }
                }
                self.templates.boot(place, version, *size, booted.as_ref(), Some(row)).await?
            }
            Preparation::Capture { parent, submission } => {
                let origin = self.capture_for_copies(parent, submission).await?;
                let mut tx = self.db.write().await?;
                sandboxes::set_origin(&mut tx, &operation.id, &origin).await?;
                history::inherit(&mut tx, parent, &operation.id, &origin).await?;
                tx.commit().await.sql()?;
            }
        }

        start().await?;
        if creating {
            return Ok(None);
        }
        let mut db = self.db.read().await?;
        let mut forked = Forked { sandboxes: Vec::new() };
        for id in ids {
            forked.sandboxes.push(sandboxes::get(&mut db, id).await?.into());
        }
        Ok(Some(Outcome::Forked(forked)))
    }

    /// Submits a [`Request::Fork`], and returns the checkpoint with the sandbox's present state.
    pub(super) async fn capture_for_copies(
        &self,
        sandbox: &SandboxId,
        submission: &Submission,
    ) -> Result<CheckpointId> {
        let capture = |api: Arc<dyn NodeApi>| async move {
            api.submit(sandbox, submission.clone()).await?.await
        };
        let intent = Intent::Submission(&submission.request);
        Ok(self.fleet.call_node(sandbox, intent, capture).await?.checkpoint.clone())
    }
}

/// Whether a launch failed in a way that booting the template again might fix.
fn is_fault_of_memory(error: &Error) -> bool {
    matches!(error.code, Code::MemoryIncompatible | Code::CheckpointDamaged | Code::VmFailed)
}

fn new_sandbox(
    caller: &Caller,
    source: Source,
    settings: SandboxSettings,
    metadata: BTreeMap<String, String>,
    place: &ChosenNode,
) -> SandboxRow {
    let now = Timestamp::now();
    let state = SandboxState::new(source.id, source.size, now);
    SandboxRow {
        id: SandboxId::generate(),
        project: caller.project.clone(),
        name: None,
        template: source.template,
        metadata,
        record: Record {
            state,
            revision: 0,
            settings,
            timeout_set_at: now,
            defaults: source.defaults,
            network: Policy::default(),
            volumes: Vec::new(),
            project: caller.project.clone(),
            ceilings: Default::default(),
            is_saving_unwanted: false,
        },
        node: place.name.clone(),
        vmm: place.vmm,
        created_at: now,
        shown_checkpoint: None,
        shown_kept: None,
        was_saving: None,
        stored_generation: 1,
        stored_state: State::Starting,
        announced: Announced::New,
        created_by: Some(caller.identity.clone()),
    }
}
