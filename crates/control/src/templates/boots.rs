//! A template's booted checkpoints: one for each size, made on first use, with the start command
//! running in it.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use warren_model::{
    Cause, CheckpointId, Code, Error, HOST_PROJECT, OperationId, ProjectId, Result, Size,
};
use warren_node_api::{Captured, Contents, Event, Events, Guest};
use warren_recipe::{Process, Startup, Tail};

use super::Templates;
use super::build_log::Log;
use crate::db::{Connection, Lock, Transaction};
use crate::fleet::choice::{ChosenNode, PlacementRequest};
use crate::tables::operations::OperationRow;
use crate::tables::template_version::{Environment, Version, command};
use crate::tables::{boots, templates};
use crate::{BASE, policy};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Without a readiness check, this is how long the start command has in which to fail.
const UNCHECKED_START: Duration = Duration::from_secs(1);

impl Templates {
    /// Boots the base template at the default size, so that the first create is quick too.
    pub async fn boot_base(&self) -> Result<()> {
        let base = templates::find(&mut *self.db.read().await?, None, BASE).await?;
        let place = self.fleet.place(&PlacementRequest::default()).await?;
        self.boot(&place, &base, Size::default(), None, None).await
    }

    /// Ensures that the version has a booted checkpoint for `size`, and makes that the origin of
    /// the operation's sandboxes. One commit does both, so a rebuild cannot come between.
    ///
    /// A checkpoint that has `failed` to launch is replaced, but only once the new boot has
    /// succeeded.
    pub(crate) async fn boot(
        &self,
        place: &ChosenNode,
        version: &Version,
        size: Size,
        failed: Option<&CheckpointId>,
        create: Option<&OperationRow>,
    ) -> Result<()> {
        let operation = create.map(|row| &row.operation.id);
        let project = create.map_or(HOST_PROJECT, |row| &row.project);
        let lock = self.boot_locks.lock_for(&format!("{} {size:?}", version.id));
        let _permit = lock.lock().await;
        let mut captured: Option<Captured> = None;
        loop {
            // Looked up again after the boot, since another replica may have made one too.
            let mut tx = self.db.write_with(&[Lock::Templates]).await?;
            let booted = boots::find(&mut tx, version, size).await?.remove(&place.fingerprint);
            if let Some(checkpoint) = booted.as_ref().filter(|id| Some(*id) != failed) {
                return self.start_from(tx, checkpoint, operation).await;
            }
            if let Some(captured) = &captured {
                if let Some(failed) = booted {
                    boots::remove(&mut tx, failed).await?;
                }
                self.store_boot(&mut tx, place, version, captured, project).await?;
                return self.start_from(tx, captured.id(), operation).await;
            }
            drop(tx);
            captured = Some(self.boot_afresh(place, version, size, project, None).await?);
        }
    }

    pub(crate) async fn store_boot(
        &self,
        db: &mut Connection,
        place: &ChosenNode,
        version: &Version,
        boot: &Captured,
        project: &ProjectId,
    ) -> Result<()> {
        let in_use: Vec<_> =
            self.fleet.reports().into_iter().map(|report| report.fingerprint).collect();
        boots::insert(
            db,
            version,
            &boot.describe(Cause::Template, None),
            &place.fingerprint,
            &in_use,
            project,
        )
        .await
    }

    async fn start_from(
        &self,
        mut tx: Transaction,
        checkpoint: &CheckpointId,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        if let Some(operation) = operation {
            crate::tables::sandboxes::set_origin(&mut tx, operation, checkpoint).await?;
        }
        self.db.prune_and_commit(tx).await
    }

    pub(super) async fn boot_afresh(
        &self,
        place: &ChosenNode,
        version: &Version,
        size: Size,
        project: &ProjectId,
        log: Option<&Log>,
    ) -> Result<Captured> {
        let tenant = self.tenant(project).await?;
        let Some(startup) = &version.spec.startup else {
            let build_vm = place.api.build_vm(tenant, &version.checkpoint, size, None).await?;
            return build_vm.capture(Contents::DiskAndMemory).await;
        };
        // A built-in template has no project, and no network either.
        let project = version.project.as_ref().unwrap_or(HOST_PROJECT);
        let rules = policy::check(version.spec.network.clone())?;
        let build_network = self.build_network(place, project, &rules);
        let build_vm =
            place.api.build_vm(tenant, &version.checkpoint, size, Some(build_network)).await?;
        let placeholders = rules.placeholders();
        let starting = start(build_vm.guest(), startup, &placeholders, log);
        let started = self.tasks.stopping.run_until_cancelled(starting).await;
        if let Some(log) = log {
            log.note_refusals(&*build_vm).await;
        }
        started.ok_or_else(Error::stopping)??;
        build_vm.capture(Contents::DiskAndMemory).await
    }
}

async fn start(
    guest: &Guest,
    startup: &Startup,
    env: &Environment,
    log: Option<&Log>,
) -> Result<()> {
    let events = guest.start_service(command(&startup.command, env)).await?;
    let ready = async {
        let Some(check) = &startup.ready else {
            sleep(UNCHECKED_START).await;
            return Ok(());
        };
        wait_until_ready(guest, check, env, startup.ready_timeout_s).await
    };
    tokio::select! {
        biased;
        Err(error) = watch(events, log) => Err(error),
        outcome = ready => outcome,
    }
}

/// A start command may well exit with 0, and leave a daemon behind.
async fn watch(mut events: Events, log: Option<&Log>) -> Result<()> {
    let mut tail = Tail::default();
    loop {
        match events.next().await {
            Some(Event::Stdout { data, .. } | Event::Stderr { data, .. }) => {
                tail.push(&data);
                log.inspect(|log| log.output(&data));
            }
            Some(Event::Gap { .. }) => {}
            Some(Event::Exit(exit)) if exit.exit_code == 0 => return Ok(()),
            Some(Event::Exit(exit)) => {
                return Err(tail.failure("the start command", exit.exit_code));
            }
            Some(Event::Interrupted(_)) | None => {
                return Err(Code::VmFailed.because("the VM was lost while the start command ran"));
            }
        }
    }
}

async fn wait_until_ready(
    guest: &Guest,
    check: &Process,
    env: &Environment,
    seconds: u32,
) -> Result<()> {
    let mut last = "it never ended".to_owned();
    let checks = async {
        loop {
            let mut tail = Tail::default();
            match guest
                .run_alone(command(check, env), &mut |bytes| tail.push(bytes))
                .await?
                .exit_code
            {
                0 => return Ok(()),
                code => last = tail.failure("it", code).detail,
            }
            sleep(CHECK_INTERVAL).await;
        }
    };
    let outcome = timeout(Duration::from_secs(seconds.into()), checks).await;
    outcome.map_err(|_| {
        Code::BuildFailed
            .because(format!("the readiness check did not pass in {seconds} s: {last}"))
    })?
}
