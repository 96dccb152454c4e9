//! The templates that every project has. `base` is made on the host, from Debian's packages. The
//! others are the Dockerfiles under `templates/`, each built at its first use.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use warren_model::{
    Actor, Cause, Code, Error, EventType, HOST_PROJECT, Policy, ProjectId, Result, Size,
};
use warren_node_api::{Captured, CheckpointSource, Progress};
use warren_recipe::{Config, Options};

use super::Templates;
use super::build_backend::{BuildBackend, Owner};
use super::build_log::Log;
use super::builds::{TIME_LIMIT, too_long};
use super::dockerfiles::{BUILT_IN, BuiltIn};
use crate::db::{Lock, Sql};
use crate::fleet::choice::PlacementRequest;
use crate::tables::template_version::{Spec, Version};
use crate::tables::{checkpoints, templates};
use crate::{BASE, policy};

const USER: &str = "user";

/// A template's disk, with the size of that and its ancestors.
type Made = (Captured, u64, Spec);

impl Templates {
    pub(crate) async fn ensure_base(&self, progress: Option<Progress>) -> Result<()> {
        let making = async {
            let api = self.fleet.place(&PlacementRequest::default()).await?.api;
            let disk = api.obtain_checkpoint(CheckpointSource::BaseDisk, progress).await?;
            let bytes = disk.describe(Cause::Template, None).stored_bytes;
            let config = Config { user: USER.into(), ..Config::default() };
            Ok((disk, bytes, Spec { config, ..Spec::default() }))
        };
        self.ensure(BASE, making).await
    }

    /// Builds the built-in template that `reference` means to the project, if it is not there yet.
    /// That takes minutes, and goes on if the caller gives up.
    // Boxed by hand, since a build's `FROM` comes back here.
    pub fn ensure_built_in<'a>(
        self: &'a Arc<Self>,
        project: &'a ProjectId,
        reference: &'a str,
    ) -> BoxFuture<'a, Result<()>> {
        async move {
            let name = templates::built_in_name(reference);
            let Some(built_in) = BUILT_IN.iter().find(|it| it.name == name) else { return Ok(()) };
            if templates::lookup(&mut *self.db.read().await?, Some(project), name).await?.is_some()
            {
                return Ok(());
            }
            let (this, cancel) = (self.clone(), self.first_builds.join(built_in.name));
            let building = self.tasks.stopping.clone().run_until_cancelled_owned(async move {
                let building = this.ensure(built_in.name, this.build_built_in(built_in).boxed());
                let built = cancel.run_until_cancelled(building).await.unwrap_or_else(|| {
                    let name = built_in.name;
                    Err(Code::Cancelled
                        .because(format!("an admin cancelled the build of `{name}`")))
                });
                built.inspect_err(
                    |error| tracing::warn!(%error, "a built-in template's build failed"),
                )
            });
            self.tasks.run_detached(async { building.await.ok_or_else(Error::stopping)? }).await
        }
        .boxed()
    }

    async fn build_built_in(self: &Arc<Self>, built_in: &'static BuiltIn) -> Result<Made> {
        let BuiltIn { name, size, least_disk_mib } = *built_in;
        tracing::info!(template = name, "building a built-in template");
        let build_size = Size { disk_mib: least_disk_mib, ..Size::DEFAULT };
        let placement = PlacementRequest { size: Some(build_size), ..PlacementRequest::default() };
        let place = self.fleet.place(&placement).await?;
        // The steps only run apt, but `base` alone knows which mirror that asks.
        let rules = policy::check(Policy { allow: vec!["*".into()], ..Policy::default() })?;
        let log = Arc::new(Log::default());
        let backend = BuildBackend::new(
            self.clone(),
            Owner::BuiltIn(built_in, log.clone()),
            build_size,
            place.api.clone(),
            self.build_network(&place, HOST_PROJECT, &rules),
            Default::default(),
        );
        let options = Options {
            scratch: self.uploads.scratch.clone(),
            disk_bytes: u64::from(least_disk_mib) << 20,
            addresses: self.addresses.clone(),
            credentials: Default::default(),
            placeholders: Default::default(),
            force: false,
        };
        let recipe = built_in.recipe()?;
        // Boxed, since it is too large to be moved about on the stack.
        let building = warren_recipe::build(&recipe, &backend, &options).boxed();
        let built = tokio::time::timeout(TIME_LIMIT, building).await.map_err(|_| too_long())?;
        let built = built.map_err(|error| {
            let refusals = String::from_iter(log.refusals().iter().map(|it| format!("{it}; ")));
            error.code.because(format!(
                "cannot build `{name}`, which needs Debian's archive: {refusals}{error}"
            ))
        })?;
        let (disk, bytes) = backend.disk_of(&built.checkpoint).await?;
        // As in `base`, a command starts in its own user's home.
        let config = Config { workdir: None, ..built.config };
        Ok((disk, bytes, Spec { config, size, startup: built.startup, ..Spec::default() }))
    }

    async fn ensure(&self, name: &str, making: impl Future<Output = Result<Made>>) -> Result<()> {
        let lock = self.boot_locks.lock_for(name);
        let _permit = lock.lock().await;
        if templates::lookup(&mut *self.db.read().await?, None, name).await?.is_some() {
            return Ok(());
        }
        let (disk, total_bytes, spec) = making.await?;
        let checkpoint = disk.describe(Cause::Template, None);
        let mut tx = self.db.write_with(&[Lock::Templates]).await?;
        // Another replica may have built it meanwhile.
        if templates::lookup(&mut tx, None, name).await?.is_some() {
            return Ok(());
        }
        checkpoints::insert_for_template(&mut tx, &checkpoint, None).await?;
        let version = Version::new(name, None, &checkpoint, spec, total_bytes);
        templates::put(&mut tx, &version).await?;
        version.event(EventType::TemplateBuilt).record(&mut tx, &Actor::default()).await?;
        tx.commit().await.sql()
    }
}
