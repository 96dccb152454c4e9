//! Builds, as operations. A build changes nothing but the cache until its last commit, which moves
//! the name and ends the operation. One that fails, is cancelled or is cut off by a crash thus
//! leaves the previous version in place, and its finished steps for the next try.

use std::sync::Arc;
use std::time::Duration;

use warren_gateway::Rules;
use warren_model::limits::{self, check_range};
use warren_model::{
    BuildLog, Cause, Code, Error, EventType, Operation, OperationId, OperationKind, Outcome,
    Paging, Result, SandboxId, Size,
};
use warren_node_api::{Captured, CheckpointSource, CommandDefaults, Contents};
use warren_recipe::{BuildTemplate, Config, Options, Recipe};

use super::Templates;
use super::build_backend::{BuildBackend, Owner};
use super::build_network::secret_placeholders;
use super::names::{changeable, own_name, point};
use super::running_builds::{Build, Unfinished, no_log};
use crate::db::Lock;
use crate::fleet::choice::{ChosenNode, PlacementRequest};
use crate::tables::operations::{self, OperationRow};
use crate::tables::template_version::{Environment, Spec, Version};
use crate::tables::{build_logs, checkpoints, quotas, storage, templates};
use crate::{Caller, policy};

/// Includes the wait for a build permit.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(3 * 3600);

pub(super) fn too_long() -> Error {
    let hours = TIME_LIMIT.as_secs() / 3600;
    Code::BuildFailed.because(format!("the build did not end in {hours} hours"))
}

/// A request that has been checked.
struct Plan {
    name: String,
    source: Source,
    place: ChosenNode,
    size: Size,
    rules: Rules,
    env: Environment,
    options: Options,
}

enum Source {
    Recipe(Recipe),
    Checkpoint(checkpoints::Source),
}

/// A version that is not stored yet, with the holds on its checkpoints.
struct Made {
    place: ChosenNode,
    version: Version,
    checkpoint: Captured,
    boot: Option<Captured>,
}

impl Templates {
    /// Starts a build, for both the native and the E2B API. With `stages`, the request is a plain
    /// list of steps, each of which may copy from an upload of its own.
    pub async fn build(
        self: &Arc<Self>,
        caller: &Caller,
        request: BuildTemplate,
    ) -> Result<Operation> {
        let plan = self.plan(caller, request).await?;
        let row = OperationRow::new(OperationKind::Build, caller, &SandboxId::default());
        self.db.make_room(&row.project, 0).await?;
        let mut tx = self.db.write().await?;
        changeable(&mut tx, caller, &plan.name).await?;
        let quotas = quotas::of_project(&mut tx, &row.project).await?;
        storage::check(&mut tx, &row.project, quotas).await?;
        if let (Source::Recipe(_), Some(quota)) = (&plan.source, quotas.memory_mib)
            && plan.size.memory_mib > quota
        {
            return Err(Code::QuotaExceeded.because(format!(
                "the project's quota is {quota} MiB of memory; lower `memory_mib`"
            )));
        }
        let (this, build) = (self.clone(), self.builds.admit(&row, caller)?);
        self.operations.begin(tx, row, move || this.carry_out(build, plan)).await
    }

    /// Does nothing to a build that has ended.
    pub async fn cancel_build(&self, caller: &Caller, id: &OperationId) -> Result<Operation> {
        let operation = self.operations.get(caller, id, Duration::ZERO).await?;
        if operation.kind != OperationKind::Build {
            return Err(Code::InvalidRequest.because("only a build can be cancelled"));
        }
        match self.builds.find(caller, id) {
            Some(build) => build.cancel.cancel(),
            None if operation.state.has_ended() => {}
            None => build_logs::cancel(&mut *self.db.autocommit().await?, id).await?,
        }
        Ok(operation)
    }

    /// Waits up to `wait` for there to be an event after the cursor.
    pub async fn build_log(
        &self,
        caller: &Caller,
        id: &OperationId,
        paging: &Paging,
        wait: Duration,
    ) -> Result<BuildLog> {
        if self.fleet.cluster().is_some() {
            return self.shared_log(caller, id, paging, wait).await;
        }
        self.builds.find(caller, id).ok_or_else(|| no_log(id))?.log.page(paging, wait).await
    }

    async fn plan(&self, caller: &Caller, request: BuildTemplate) -> Result<Plan> {
        let name = own_name(&request.name)?.to_owned();
        let size = Size::default().with(request.vcpus, request.memory_mib, request.disk_mib)?;
        let ready_timeout_s = request.start.as_ref().and_then(|start| start.ready_timeout_s);
        check_range("start.ready_timeout_s", ready_timeout_s, limits::READY_SECONDS)?;
        let source = match request.recipe()? {
            Some(recipe) => Source::Recipe(recipe),
            None => {
                let reference = request.checkpoint.unwrap_or_default();
                Source::Checkpoint(
                    self.db.saved_checkpoint(caller.checkpoints(), &reference).await?.1,
                )
            }
        };
        let rules = policy::check(request.network.unwrap_or_default())?;
        if rules.policy().may_ask() {
            return Err(Code::InvalidRequest
                .because("a build cannot wait for approval, so its policy cannot ask"));
        }
        let mut env = rules.placeholders();
        if let Source::Recipe(recipe) = &source {
            env.extend(recipe.scope.proxy_variables());
        }
        env.extend(request.env.unwrap_or_default());
        limits::check_env(&env)?;
        let options = Options {
            scratch: self.uploads.scratch.clone(),
            disk_bytes: u64::from(size.disk_mib) << 20,
            addresses: self.addresses.clone(),
            credentials: request.credentials.unwrap_or_default(),
            placeholders: secret_placeholders(&rules),
            force: request.force.unwrap_or(false),
        };
        let placement = match &source {
            Source::Recipe(_) => {
                PlacementRequest { size: Some(size), ..PlacementRequest::default() }
            }
            Source::Checkpoint(source) => {
                PlacementRequest::to_read(std::slice::from_ref(&source.id))
            }
        };
        Ok(Plan {
            name,
            source,
            place: self.fleet.place(&placement).await?,
            size,
            rules,
            env,
            options,
        })
    }

    async fn carry_out(
        self: Arc<Self>,
        unfinished: Unfinished,
        plan: Plan,
    ) -> Result<Option<Outcome>> {
        let build = &unfinished.0;
        let made = tokio::select! {
            made = self.make(build, plan) => made,
            _ = build.cancel.run_until_cancelled(self.keep_sharing(build)) => {
                Err(Code::Cancelled.because("the build was cancelled"))
            }
            () = self.tasks.stopping.cancelled() => {
                Err(Code::Interrupted.because("the server stopped during the build; try again"))
            }
            () = tokio::time::sleep(TIME_LIMIT) => Err(too_long()),
        };
        if self.fleet.cluster().is_some() {
            build.log.end();
            // A log that lacks its last lines is no reason to fail the build.
            let _ = self.share(build, true).await;
        }
        self.publish(build, made?).await.map(Some)
    }

    async fn make(self: &Arc<Self>, build: &Arc<Build>, plan: Plan) -> Result<Made> {
        let Plan { name, source, place, size, rules, env, options } = plan;
        let new_version = |captured: &Captured, spec, bytes| {
            Version::new(
                &name,
                Some(&build.project),
                &captured.describe(Cause::Template, None),
                spec,
                bytes,
            )
        };
        let recipe = match source {
            Source::Recipe(recipe) => recipe,
            Source::Checkpoint(source) => {
                let checkpoint = place
                    .api
                    .obtain_checkpoint(
                        CheckpointSource::CopyOf(source.id.clone(), Contents::DiskAndMemory),
                        None,
                    )
                    .await?;
                let CommandDefaults { user, cwd, env, .. } = source.defaults;
                let config = Config { user, workdir: cwd, env, ..Config::default() };
                let spec = Spec { config, size: source.size, ..Spec::default() };
                let bytes =
                    checkpoints::bytes_in_line(&mut *self.db.read().await?, &source.id).await?;
                return Ok(Made {
                    version: new_version(&checkpoint, spec, bytes),
                    checkpoint,
                    boot: None,
                    place,
                });
            }
        };

        let _permit = match self.admission.builds.try_take(&build.project) {
            Some(permit) => permit,
            None => {
                build.log.note("waiting for other builds to end");
                self.admission.builds.take(&build.project).await
            }
        };
        let policy = rules.policy().clone();
        let build_network = self.build_network(&place, &build.project, &rules);
        let backend = BuildBackend::new(
            self.clone(),
            Owner::Project(build.clone()),
            size,
            place.api.clone(),
            build_network,
            env,
        );
        let built = warren_recipe::build(&recipe, &backend, &options).await?;
        limits::check_env(&built.config.env)?;

        // A template that is built on one with memory inherits only its disk.
        let (checkpoint, bytes) = backend.disk_of(&built.checkpoint).await?;
        let saved = checkpoint.describe(Cause::Template, None).size;
        let spec = Spec {
            config: built.config,
            size: Size { disk_mib: size.disk_mib.max(saved.disk_mib), ..size },
            network: built.startup.as_ref().map(|_| policy).unwrap_or_default(),
            startup: built.startup,
        };
        let version = new_version(&checkpoint, spec, bytes);
        let twin = templates::twin(&mut *self.db.read().await?, &version).await?;
        if let Some(twin) = twin.filter(|_| !options.force) {
            return Ok(Made {
                version: Version { name: version.name, ..twin },
                checkpoint,
                boot: None,
                place,
            });
        }
        // Templates are normally booted on first use, but a start command is tested during the
        // build.
        let mut boot = None;
        if version.spec.startup.is_some() {
            build.log.note("running the start command");
            boot = Some(
                self.boot_afresh(
                    &place,
                    &version,
                    version.spec.size,
                    &build.project,
                    Some(&build.log),
                )
                .await?,
            );
        }
        Ok(Made { place, version, checkpoint, boot })
    }

    async fn publish(
        &self,
        build: &Build,
        Made { place, version, checkpoint, boot }: Made,
    ) -> Result<Outcome> {
        let mut tx =
            self.db.write_with(&[Lock::Templates, Lock::CheckpointsShared(&build.project)]).await?;
        // The checkpoint's row may have been pruned meanwhile, with a cached step or another
        // template.
        if !checkpoints::exists(&mut tx, checkpoint.id()).await? {
            let new = checkpoint.describe(Cause::Template, None);
            checkpoints::insert_for_template(&mut tx, &new, Some(&build.project)).await?;
        }
        let version = point(&mut tx, &build.caller, version, EventType::TemplateBuilt).await?;
        if let Some(boot) = &boot {
            self.store_boot(&mut tx, &place, &version, boot, &build.project).await?;
        }
        let outcome = Outcome::Template(Box::new(version.into()));
        operations::succeed_with(&mut tx, &build.operation, Some(outcome.clone())).await?;
        operations::require_success(&mut tx, &build.operation).await?;
        self.db.prune_and_commit(tx).await.map(|()| outcome)
    }
}
