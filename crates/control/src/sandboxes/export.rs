//! Moving a checkpoint between installations, as one file. A node writes and reads the file.

use serde::{Deserialize, Serialize};
use warren_model::{Cause, Checkpoint, Code, IdKind, Result, limits};
use warren_node_api::{ByteStream, CommandDefaults, Contents, ImportedCheckpoint, Tenant};

use super::Sandboxes;
use crate::Caller;
use crate::db::{Lock, Sql};
use crate::fleet::choice::PlacementRequest;
use crate::tables::{checkpoints, quotas, storage};

/// What a sandbox inherits from a checkpoint's row. It holds no policy and no secret.
#[derive(Serialize, Deserialize)]
struct Details {
    template: String,
    defaults: CommandDefaults,
}

impl Details {
    /// Applies the limits that these values would have met in a request.
    fn check(&self) -> Result<()> {
        let CommandDefaults { user, cwd, env, start } = &self.defaults;
        limits::check_text("template", &self.template, limits::TEMPLATE_NAME_BYTES)?;
        limits::check_text("user", user, limits::USER_BYTES)?;
        cwd.iter().try_for_each(|cwd| limits::check_path("cwd", cwd))?;
        let start = serde_json::to_string(start).map_err(|error| Code::Internal.because(error))?;
        limits::check_total("start", start.len(), limits::COMMAND_LINE_BYTES, "bytes")?;
        limits::check_env(env)
    }
}

impl Sandboxes {
    pub async fn export(
        &self,
        caller: &Caller,
        reference: &str,
        contents: Contents,
    ) -> Result<ByteStream> {
        let (_, source) = self.db.saved_checkpoint(caller.checkpoints(), reference).await?;
        let details = Details { template: source.template, defaults: source.defaults };
        let details =
            serde_json::to_value(details).map_err(|error| Code::Internal.because(error))?;
        let placement = PlacementRequest::to_read(std::slice::from_ref(&source.id));
        let node = self.fleet.place(&placement).await?.api;
        node.export(&caller.project, &source.id, contents, details).await
    }

    /// `memory` defaults to whether the caller may import it.
    pub async fn import(
        &self,
        caller: &Caller,
        name: Option<String>,
        memory: Option<bool>,
        file: ByteStream,
    ) -> Result<Checkpoint> {
        limits::check_name(name.as_deref(), IdKind::Checkpoint)?;
        // A VMM parses the device state, which no guest could otherwise choose.
        if memory == Some(true) && !caller.key.admin {
            return Err(Code::Forbidden.because(
                "only an admin key may import memory; leave out `memory` to import the disk",
            ));
        }
        let contents = Contents::with_memory(memory.or(Some(caller.key.admin)));
        let project = &caller.project;
        self.db.admit_checkpoint(project).await?;
        let quotas = quotas::of_project(&mut *self.db.read().await?, project).await?;
        let tenant = Tenant { project: project.clone(), ceilings: quotas.into() };
        let node = self.fleet.place(&PlacementRequest::default()).await?.api;
        let ImportedCheckpoint { captured, details } = node.import(tenant, contents, file).await?;

        let recording = async {
            let details: Details = serde_json::from_value(details).map_err(|_| {
                Code::InvalidRequest
                    .because("the file cannot be imported: its header cannot be read")
            })?;
            details.check()?;
            let new = captured.describe(Cause::Request, name);
            self.db.make_room(project, new.stored_bytes).await?;
            let mut tx = self.db.write_with(&[Lock::CheckpointsShared(project)]).await?;
            checkpoints::insert_import(
                &mut tx,
                &new,
                project,
                &details.template,
                &details.defaults,
                &caller.actor(),
            )
            .await?;
            storage::check(&mut tx, project, quotas).await?;
            let checkpoint = checkpoints::get(&mut tx, &new.id).await?;
            tx.commit().await.sql().map(|()| checkpoint)
        };
        let recorded = recording.await;
        drop(captured);
        recorded.inspect_err(|_| self.db.garbage.notify_one())
    }
}
