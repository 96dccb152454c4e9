//! The server's implementation of the builder's `Backend`: the project's cache, templates and
//! uploads, and real VMs.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use warren_model::{Cause, HOST_PROJECT, Policy, ProjectId, Result, Size};
use warren_node_api::{
    BuildNetwork, BuildVm, ByteStream, Captured, CheckpointSource, Contents, NodeApi,
};
use warren_recipe::{Backend, Config, Event, GuestMount, ImportTarget, Network, Process, Sandbox};

use super::Templates;
use super::build_log::Log;
use super::dockerfiles::BuiltIn;
use super::running_builds::Build;
use crate::db::{Lock, Sql};
use crate::tables::template_version::{Environment, command};
use crate::tables::{build_steps, quotas, storage, templates};

const HOME: &str = "/home/user";
/// The empty disk's key in the build cache.
const EMPTY_DISK: &str = "empty";

/// Whom a build is for.
#[derive(Clone)]
pub(super) enum Owner {
    Project(Arc<Build>),
    /// It is built once, so it has no cache. Its context is in the program.
    BuiltIn(&'static BuiltIn, Arc<Log>),
}

impl Owner {
    fn project(&self) -> &ProjectId {
        match self {
            Self::Project(build) => &build.project,
            Self::BuiltIn(..) => HOST_PROJECT,
        }
    }

    fn log(&self) -> &Log {
        match self {
            Self::Project(build) => &build.log,
            Self::BuiltIn(_, log) => log,
        }
    }
}

#[derive(Clone)]
pub(super) struct BuildBackend {
    templates: Arc<Templates>,
    owner: Owner,
    size: Size,
    api: Arc<dyn NodeApi>,
    build_network: BuildNetwork,
    env: Arc<Environment>,
    /// A hold on each checkpoint that was given to the builder, and its size including its
    /// ancestors.
    held: Arc<Mutex<HashMap<String, (Captured, u64)>>>,
}

impl BuildBackend {
    pub(super) fn new(
        templates: Arc<Templates>,
        owner: Owner,
        size: Size,
        api: Arc<dyn NodeApi>,
        build_network: BuildNetwork,
        env: Environment,
    ) -> Self {
        Self {
            templates,
            owner,
            size,
            api,
            build_network,
            env: Arc::new(env),
            held: Arc::default(),
        }
    }

    /// One of the builder's checkpoints without its memory, and its size including its ancestors.
    pub(super) async fn disk_of(&self, checkpoint: &str) -> Result<(Captured, u64)> {
        let held = self.hold(checkpoint).await?;
        let disk = match held.has_memory() {
            true => {
                self.api
                    .obtain_checkpoint(
                        CheckpointSource::CopyOf(checkpoint.into(), Contents::DiskOnly),
                        None,
                    )
                    .await?
            }
            false => held,
        };
        Ok((disk, self.total_bytes(checkpoint)))
    }

    async fn hold(&self, checkpoint: &str) -> Result<Captured> {
        self.api.obtain_checkpoint(CheckpointSource::Existing(checkpoint.into()), None).await
    }

    fn total_bytes(&self, checkpoint: &str) -> u64 {
        self.held.lock().get(checkpoint).map_or(0, |(_, bytes)| *bytes)
    }

    fn keep(&self, checkpoint: Captured, total_bytes: u64) -> String {
        let id = checkpoint.id().to_string();
        self.held.lock().insert(id.clone(), (checkpoint, total_bytes));
        id
    }

    /// The cache key includes the disk's size, since a disk cannot shrink.
    fn key(&self, build: &Build, key: &str) -> String {
        build.caller.private_name(&format!("{} {key}", self.size.disk_mib))
    }

    async fn cache(&self, key: &str, captured: Captured, bytes_beneath: u64) -> Result<String> {
        let new = captured.describe(Cause::Template, None);
        let total_bytes = bytes_beneath + new.stored_bytes;
        let Owner::Project(build) = &self.owner else {
            return Ok(self.keep(captured, total_bytes));
        };
        let (db, project) = (&self.templates.db, &build.project);
        db.make_room(project, new.stored_bytes).await?;
        let mut tx = db.write_with(&[Lock::Templates]).await?;
        build_steps::put(&mut tx, project, &self.key(build, key), &new, total_bytes).await?;
        let quotas = quotas::of_project(&mut tx, project).await?;
        storage::check(&mut tx, project, quotas).await?;
        db.prune_and_commit(tx).await?;
        Ok(self.keep(captured, total_bytes))
    }
}

#[async_trait]
impl Backend for BuildBackend {
    async fn cached(&self, key: &str) -> Result<Option<String>> {
        let Owner::Project(build) = &self.owner else { return Ok(None) };
        let mut tx = self.templates.db.write_with(&[Lock::Templates]).await?;
        let found =
            build_steps::get_and_touch(&mut tx, &build.project, &self.key(build, key)).await?;
        tx.commit().await.sql()?;
        let Some((checkpoint, bytes)) = found else { return Ok(None) };
        // A checkpoint that is damaged, or has just been collected, counts as a cache miss.
        let held = self.hold(&checkpoint).await.ok();
        Ok(held.map(|held| self.keep(held, bytes.cast_unsigned())))
    }

    async fn template(&self, name: &str) -> Result<Option<(String, Config)>> {
        self.templates.ensure_built_in(self.owner.project(), name).await?;
        let project = Some(self.owner.project());
        let found = templates::lookup(&mut *self.templates.db.read().await?, project, name).await?;
        let Some(version) = found else { return Ok(None) };
        let held = self.hold(&version.checkpoint).await?;
        let mut config = version.spec.config;
        // Steps would otherwise start in `/`, where a built-in template's user cannot write.
        if version.project.is_none() {
            config.workdir = Some(HOME.into());
        }
        Ok(Some((self.keep(held, version.total_bytes), config)))
    }

    async fn empty_disk(&self) -> Result<String> {
        if let Some(checkpoint) = self.cached(EMPTY_DISK).await? {
            return Ok(checkpoint);
        }
        self.cache(
            EMPTY_DISK,
            self.api.obtain_checkpoint(CheckpointSource::EmptyDisk, None).await?,
            0,
        )
        .await
    }

    async fn upload(&self, id: &str) -> Result<File> {
        match &self.owner {
            Owner::Project(build) => self.templates.open_upload(&build.caller, id).await,
            Owner::BuiltIn(built_in, _) => built_in.context(&self.templates.uploads.scratch),
        }
    }

    async fn launch(&self, checkpoint: &str, network: Network) -> Result<Box<dyn Sandbox>> {
        let mut build_network = self.build_network.clone();
        if network == Network::None {
            build_network.policy = Policy::default();
        }
        let tenant = self.templates.tenant(self.owner.project()).await?;
        let build_vm =
            self.api.build_vm(tenant, &checkpoint.into(), self.size, Some(build_network)).await?;
        Ok(Box::new(StepVm {
            backend: self.clone(),
            build_vm,
            network,
            checkpoint: checkpoint.into(),
        }))
    }

    fn report(&self, event: Event<'_>) {
        self.owner.log().report(event);
    }
}

struct StepVm {
    backend: BuildBackend,
    build_vm: Box<dyn BuildVm>,
    network: Network,
    /// The checkpoint that the VM started from, or last captured.
    checkpoint: String,
}

#[async_trait]
impl Sandbox for StepVm {
    async fn run(
        &mut self,
        process: &Process,
        output: &mut (dyn for<'a> FnMut(&'a [u8]) + Send),
    ) -> Result<i32> {
        let exit =
            self.build_vm.guest().run_alone(command(process, &self.backend.env), output).await?;
        // The notes say what to allow, which would not help a step that asked for no network.
        if self.network == Network::Allowed {
            self.backend.owner.log().note_refusals(&*self.build_vm).await;
        }
        if exit.out_of_memory {
            output(b"\n[a process was killed for want of memory; raise `memory_mib`]\n");
        }
        Ok(exit.exit_code)
    }

    async fn unpack(&mut self, placement: &ImportTarget, archive: ByteStream) -> Result<()> {
        self.build_vm.guest().import(placement.clone(), archive).await
    }

    async fn pack(&mut self, path: &str) -> Result<ByteStream> {
        self.build_vm.guest().export(path).await
    }

    async fn mount(&mut self, mounts: Vec<GuestMount>) -> Result<()> {
        self.build_vm.guest().mount(mounts).await
    }

    async fn unmount(&mut self) -> Result<()> {
        self.build_vm.guest().unmount().await
    }

    async fn capture(&mut self, key: &str) -> Result<String> {
        let captured = self.build_vm.capture(Contents::DiskOnly).await?;
        self.checkpoint =
            self.backend.cache(key, captured, self.backend.total_bytes(&self.checkpoint)).await?;
        Ok(self.checkpoint.clone())
    }
}
