//! The templates that every project has. Their disks are made on the host, from Debian's packages.

use std::sync::Arc;

use warren_model::{Actor, Cause, Error, EventType, Result};
use warren_node_api::{CheckpointSource, Progress};
use warren_recipe::{Config, Process, Startup};

use super::Templates;
use crate::db::{Lock, Sql};
use crate::fleet::choice::PlacementRequest;
use crate::tables::template_version::{Spec, Version};
use crate::tables::{checkpoints, templates};
use crate::{BASE, INTERPRETER};

pub(crate) const HOME: &str = "/home/user";
const USER: &str = "user";
/// An emulated CPU takes minutes to import pandas on a busy host.
const INTERPRETER_READY_S: u32 = 600;

impl Templates {
    pub(crate) async fn ensure_base(&self, progress: Option<Progress>) -> Result<()> {
        self.ensure(BASE, CheckpointSource::BaseDisk, None, progress).await
    }

    /// Builds the interpreter's template if `reference` means it, and it is not there yet. That
    /// takes minutes, and goes on if the caller gives up.
    pub async fn ensure_built_in(self: &Arc<Self>, reference: &str) -> Result<()> {
        if warren_model::template_name(reference) != Ok(INTERPRETER) {
            return Ok(());
        }
        let run = |argv: &[&str]| Process {
            argv: argv.iter().map(|&word| word.into()).collect(),
            env: Default::default(),
            user: USER.into(),
            cwd: HOME.into(),
            timeout_s: None,
        };
        let startup = Startup {
            command: run(&["warren-interpreter"]),
            ready: Some(run(&["warren-interpreter", "--wait"])),
            ready_timeout_s: INTERPRETER_READY_S,
        };
        let this = self.clone();
        let building = self.tasks.stopping.clone().run_until_cancelled_owned(async move {
            this.ensure(INTERPRETER, CheckpointSource::InterpreterDisk, Some(startup), None).await
        });
        self.tasks.run_detached(async { building.await.ok_or_else(Error::stopping)? }).await
    }

    async fn ensure(
        &self,
        name: &str,
        disk: CheckpointSource,
        startup: Option<Startup>,
        progress: Option<Progress>,
    ) -> Result<()> {
        let lock = self.boot_locks.lock_for(name);
        let _permit = lock.lock().await;
        if templates::lookup(&mut *self.db.read().await?, None, name).await?.is_some() {
            return Ok(());
        }
        let api = self.fleet.place(&PlacementRequest::default()).await?.api;
        let captured = api.obtain_checkpoint(disk, progress).await?;
        let checkpoint = captured.describe(Cause::Template, None);
        let config = Config { user: USER.into(), ..Config::default() };
        let spec = Spec { config, startup, ..Spec::default() };
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        // Another replica may have built it meanwhile.
        if templates::lookup(&mut tx, None, name).await?.is_some() {
            return Ok(());
        }
        checkpoints::insert_for_template(&mut tx, &checkpoint, None).await?;
        let version = Version::new(name, None, &checkpoint, spec, checkpoint.stored_bytes);
        templates::put(&mut tx, &version).await?;
        version.event(EventType::TemplateBuilt).record(&mut tx, &Actor::default()).await?;
        tx.commit().await.sql()
    }
}
