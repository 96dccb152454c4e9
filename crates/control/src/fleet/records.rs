//! A node's record store, kept in the database. In a cluster this is where a lost node is fenced.

use std::sync::Arc;

use async_trait::async_trait;
use warren_cluster::Credentials;
use warren_gateway::NameMap;
use warren_model::{
    Actor, Cause, Code, Decision, OperationId, Outcome, ProjectId, Result, SandboxId, VmId, Vmm,
};
use warren_node_api::{
    DiskUse, NewApproval, NewCheckpoint, Owner, PlainSecret, Purge, RecentSteps, Record,
    RecordStore, StateUpdate, StepRecord, Used,
};

use crate::access::secrets;
use crate::database::Database;
use crate::db::{Connection, Lock, Sql, Transaction, lock};
use crate::tables::approvals::{self, Abandoned};
use crate::tables::nodes::{self, NodeRow};
use crate::tables::sandbox_row::SandboxRow;
use crate::tables::{
    checkpoints, decisions, name_maps, operations, quotas, sandboxes, steps, storage, usage,
};

/// The node that is writing.
pub(crate) enum NodeIdentity {
    Local(WritingNode),
    /// A cluster node. Its calls are accepted only while it has a lease, and only for its own
    /// sandboxes.
    Member(Credentials),
}

#[derive(Clone)]
pub(crate) struct WritingNode {
    pub name: String,
    pub vmm: Vmm,
    pub capacity_mib: u64,
    pub takes_sandboxes: bool,
}

/// `None` unless the credentials are those of a node that is not lost.
pub(crate) async fn member(
    db: &mut Connection,
    credentials: &Credentials,
) -> Result<Option<NodeRow>> {
    let node = nodes::get(db, &credentials.node).await?;
    Ok(node.filter(|node| node.credentials.has_pass(&credentials.pass) && !node.is_lost()))
}

pub(crate) struct NodeRecords {
    pub db: Arc<Database>,
    pub identity: NodeIdentity,
}

impl NodeRecords {
    /// The node cannot be declared lost until this transaction has ended.
    async fn begin(&self, sandbox: &SandboxId) -> Result<Transaction> {
        let node = match &self.identity {
            NodeIdentity::Local(writer) => &writer.name,
            NodeIdentity::Member(credentials) => &credentials.node,
        };
        self.db.write_with(&[Lock::MembershipShared(node), Lock::Sandbox(sandbox)]).await
    }

    async fn writer(&self, db: &mut Connection) -> Result<WritingNode> {
        let credentials = match &self.identity {
            NodeIdentity::Local(writer) => return Ok(writer.clone()),
            NodeIdentity::Member(credentials) => credentials,
        };
        let lost = || {
            Code::NodeUnavailable.because(format!("node {} has lost its lease", credentials.node))
        };
        let node = member(db, credentials).await?.ok_or_else(lost)?;
        let (vmm, capacity_mib) = (node.report.vmm, node.report.capacity_mib);
        Ok(WritingNode {
            name: node.name().into(),
            vmm,
            capacity_mib,
            takes_sandboxes: node.takes_sandboxes(),
        })
    }

    async fn own(&self, db: &mut Connection, sandbox: &SandboxId) -> Result<SandboxRow> {
        let writer = self.writer(db).await?;
        let sandbox = sandboxes::get(db, sandbox).await?;
        writer.check_has(&sandbox).map(|()| sandbox)
    }

    /// Returns the sandbox's project, if the update may have left checkpoints of it unneeded.
    async fn store(
        &self,
        tx: &mut Connection,
        writer: &WritingNode,
        update: StateUpdate,
    ) -> Result<Option<ProjectId>> {
        let mut sandbox = sandboxes::get(tx, &update.sandbox).await?;
        if is_repeat(tx, &update, writer, &sandbox).await? {
            return Ok(None);
        }
        writer.check_has(&sandbox)?;
        let before = &sandbox.record.state;
        if update.revision <= sandbox.record.revision || update.state.generation < before.generation
        {
            return Err(
                Code::Interrupted.because("the sandbox has changed since the update was made")
            );
        }
        let may_free = update.checkpoint.is_some()
            || update.state.checkpoint != before.checkpoint
            || update.state.saving != before.saving;
        if may_free || update.state.kept_checkpoint.is_some() {
            lock(tx, Lock::CheckpointsShared(&sandbox.project)).await?;
        }

        if let Some(saved) =
            update.checkpoint.as_ref().filter(|it| sandbox.was_saving.as_ref() == Some(&it.id))
        {
            checkpoints::finish_saving(tx, saved).await?;
        } else if let Some(checkpoint) = &update.checkpoint {
            let holder =
                matches!(self.identity, NodeIdentity::Member(_)).then(|| writer.name.clone());
            checkpoints::insert(
                tx,
                &NewCheckpoint { holder, ..checkpoint.clone() },
                &sandbox,
                &update.actor,
            )
            .await?;
            if update.state.saving.as_ref().is_some_and(|it| it.checkpoint == checkpoint.id) {
                checkpoints::begin_saving(tx, &checkpoint.id).await?;
            }
            storage::forget_before(tx, &update.sandbox, &checkpoint.id).await?;
            if checkpoint.cause != Cause::Request {
                checkpoints::thin(tx, &update.sandbox).await?;
            }
        }
        if let Some(kept) = &update.state.kept_checkpoint {
            let crashed = update.checkpoint.as_ref().is_some_and(|it| it.cause == Cause::Crash);
            let cause = if crashed { Cause::Crash } else { Cause::Rollback };
            checkpoints::count_as_left_behind(tx, kept, &update.sandbox, cause).await?;
        }

        let reserved_before = sandbox.reserved_mib();
        (sandbox.record.state, sandbox.record.revision) = (update.state, update.revision);
        sandbox.vmm = writer.vmm;
        sandboxes::update_state(tx, &sandbox, &update.actor).await?;
        if sandbox.reserved_mib() > reserved_before {
            self.reserve(tx, &writer.name, &sandbox.project).await?;
        }

        if let Some(operation) = &update.completes {
            match update.checkpoint.filter(|checkpoint| checkpoint.cause == Cause::Request) {
                Some(asked_for) => {
                    let result = Outcome::Checkpoint(checkpoints::get(tx, &asked_for.id).await?);
                    operations::succeed_with(tx, operation, Some(result)).await?;
                }
                None => operations::succeed(tx, operation).await?,
            }
            operations::require_success(tx, operation).await?;
        }
        Ok(may_free.then_some(sandbox.project))
    }

    /// Checks quotas and capacity. In a cluster a full node gives `NodeUnavailable`, so another is
    /// tried.
    async fn reserve(&self, db: &mut Connection, node: &str, project: &ProjectId) -> Result<()> {
        let quotas = quotas::of_project(db, project).await?;
        quotas::check_memory(db, project, quotas).await?;
        storage::check_resume(db, project, quotas).await?;
        // Read again under the lock, which draining the node takes too.
        lock(db, Lock::Capacity(node)).await?;
        let writer = self.writer(db).await?;
        if !writer.takes_sandboxes {
            return Err(
                Code::NodeUnavailable.because(format!("node {} is being drained", writer.name))
            );
        }
        match (quotas::check_capacity(db, &writer.name, writer.capacity_mib).await, &self.identity)
        {
            (Err(error), NodeIdentity::Member(_)) if error.code == Code::NoCapacity => {
                Err(Code::NodeUnavailable.because(error))
            }
            (checked, _) => checked,
        }
    }
}

impl WritingNode {
    fn check_has(&self, sandbox: &SandboxRow) -> Result<()> {
        if sandbox.node != self.name {
            return Err(
                Code::NodeUnavailable.because("the sandbox has moved to another node; try again")
            );
        }
        Ok(())
    }
}

/// Whether this is a retry of a stored update. A paused sandbox may since have moved to another
/// node, but then the update's checkpoint shows whether it was stored.
async fn is_repeat(
    db: &mut Connection,
    update: &StateUpdate,
    writer: &WritingNode,
    sandbox: &SandboxRow,
) -> Result<bool> {
    match &update.checkpoint {
        _ if update.revision > sandbox.record.revision => Ok(false),
        Some(checkpoint) => checkpoints::exists(db, &checkpoint.id).await,
        None => Ok(writer.check_has(sandbox).is_ok()),
    }
}

#[async_trait]
impl RecordStore for NodeRecords {
    async fn read(&self, sandbox: &SandboxId) -> Result<Record> {
        let mut db = self.db.read().await?;
        let record = self.own(&mut db, sandbox).await?.record;
        let ceilings = quotas::of_project(&mut db, &record.project).await?.into();
        let is_saving_unwanted = match &record.state.saving {
            Some(saving) => !checkpoints::exists(&mut db, &saving.checkpoint).await?,
            None => false,
        };
        Ok(Record { ceilings, is_saving_unwanted, ..record })
    }

    async fn write(&self, update: StateUpdate) -> Result<()> {
        self.write_all(vec![update]).await
    }

    async fn write_all(&self, mut updates: Vec<StateUpdate>) -> Result<()> {
        updates.sort_by(|a, b| a.sandbox.cmp(&b.sandbox));
        let Some((first, others)) = updates.split_first() else { return Ok(()) };
        let mut tx = self.begin(&first.sandbox).await?;
        for other in others {
            lock(&mut tx, Lock::Sandbox(&other.sandbox)).await?;
        }
        let (writer, mut to_prune) = (self.writer(&mut tx).await?, None);
        for update in updates {
            to_prune = self.store(&mut tx, &writer, update).await?.or(to_prune);
        }
        match to_prune {
            Some(project) => self.db.prune_own_and_commit(tx, &project).await,
            None => tx.commit().await.sql(),
        }
    }

    async fn remove(
        &self,
        sandbox: &SandboxId,
        purge: Purge,
        completes: Option<&OperationId>,
        actor: &Actor,
    ) -> Result<()> {
        let mut tx = self.begin(sandbox).await?;
        let project = match self.own(&mut tx, sandbox).await {
            Err(error) if error.code == Code::SandboxNotFound => ProjectId::default(),
            found => found?.project,
        };
        sandboxes::remove(&mut tx, sandbox, purge, actor).await?;
        if let Some(operation) = completes {
            operations::succeed(&mut tx, operation).await?;
        }
        self.db.prune_own_and_commit(tx, &project).await
    }

    async fn admit_checkpoint(&self, sandbox: &SandboxId) -> Result<()> {
        let project = self.own(&mut *self.db.read().await?, sandbox).await?.project;
        self.db.admit_checkpoint(&project).await
    }

    async fn report_disk(&self, sandbox: &SandboxId, vm: &VmId, used: DiskUse) -> Result<u64> {
        let db = &self.db;
        let SandboxRow { project, record, .. } = self.own(&mut *db.read().await?, sandbox).await?;
        // The record of a sandbox's disk is its new VM's, so the one that a rollback left has none.
        let is_left_behind = record.state.saving.as_ref().is_some_and(|saving| saving.vm == *vm);
        if !is_left_behind
            && !storage::is_on_record(&mut *db.read().await?, sandbox, vm, &used).await?
        {
            let mut tx = self.begin(sandbox).await?;
            if self.own(&mut tx, sandbox).await?.record.state.phase.vm() != Some(vm) {
                return Err(Code::Interrupted.because("that VM is not the sandbox's at present"));
            }
            storage::record(&mut tx, sandbox, vm, &used).await?;
            tx.commit().await.sql()?;
        }
        db.make_room(&project, if is_left_behind { used.written_bytes } else { 0 }).await
    }

    async fn recent_steps(&self, sandbox: &SandboxId) -> Result<RecentSteps> {
        let mut db = self.db.read().await?;
        self.own(&mut db, sandbox).await?;
        steps::recent(&mut db, sandbox).await
    }

    async fn save_steps(&self, sandbox: &SandboxId, records: Vec<StepRecord>) -> Result<()> {
        let mut tx = self.begin(sandbox).await?;
        let sandbox = self.own(&mut tx, sandbox).await?;
        for record in &records {
            steps::save(&mut tx, &sandbox, record).await?;
        }
        tx.commit().await.sql()
    }

    async fn names(&self, sandbox: &SandboxId) -> Result<NameMap> {
        let mut db = self.db.read().await?;
        self.own(&mut db, sandbox).await?;
        name_maps::get(&mut db, sandbox).await
    }

    async fn save_names(&self, sandbox: &SandboxId, names: NameMap) -> Result<()> {
        let mut tx = self.begin(sandbox).await?;
        self.own(&mut tx, sandbox).await?;
        name_maps::put(&mut tx, sandbox, &names).await?;
        tx.commit().await.sql()
    }

    async fn save_decisions(
        &self,
        sandbox: &SandboxId,
        dropped: u64,
        batch: Vec<Decision>,
    ) -> Result<u64> {
        let mut tx = self.begin(sandbox).await?;
        self.own(&mut tx, sandbox).await?;
        let last = decisions::append(&mut tx, sandbox, dropped, &batch).await?;
        tx.commit().await.sql().map(|()| last)
    }

    async fn open_approval(&self, sandbox: &SandboxId, approval: NewApproval) -> Result<()> {
        let mut tx = self.begin(sandbox).await?;
        self.own(&mut tx, sandbox).await?;
        approvals::insert(&mut tx, sandbox, &approval).await?;
        tx.commit().await.sql()
    }

    async fn close_approval(&self, sandbox: &SandboxId, id: &str) -> Result<()> {
        let mut tx = self.begin(sandbox).await?;
        self.own(&mut tx, sandbox).await?;
        approvals::close(&mut tx, Abandoned::One(sandbox, id)).await?;
        tx.commit().await.sql()
    }

    async fn secret(&self, owner: &Owner, name: &str) -> Result<Option<PlainSecret>> {
        let mut db = self.db.read().await?;
        let project = match owner {
            Owner::Sandbox(id) => self.own(&mut db, id).await?.project,
            Owner::Build(ticket) => {
                self.db.tickets.project(ticket, &self.writer(&mut db).await?.name)?
            }
        };
        secrets::open(&mut db, &self.db.vault, &project, name).await
    }

    async fn add_usage(&self, sandbox: &SandboxId, used: Used) -> Result<()> {
        let mut tx = self.db.write().await?;
        let sandbox = self.own(&mut tx, sandbox).await?;
        usage::add(&mut tx, &sandbox, used).await?;
        tx.commit().await.sql()
    }
}
