//! A row of the `template_versions` table, with the name that it was found by.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use warren_model::{
    CheckpointId, EventType, Policy, ProjectId, Result, Size, StartCommand, Template,
};
use warren_node_api::{CommandDefaults, NewCheckpoint};
use warren_recipe::{Config, Process, Startup};

use super::checkpoints;
use super::events::NewEvent;
use crate::db::{Columns, Row, now};

pub const BASE: &str = "base";
/// Named as E2B's SDKs ask for it.
pub const INTERPRETER: &str = "code-interpreter-v1";
/// `base`, with the tools that E2B's template of that name has.
pub const E2B_BASE: &str = "e2b-base";

/// All that a version holds besides its checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Spec {
    pub config: Config,
    pub size: Size,
    pub startup: Option<Startup>,
    /// What the start command may reach until it is ready.
    pub network: Policy,
}

#[derive(Clone, Debug)]
pub(crate) struct Version {
    pub id: String,
    /// The name that the version was looked up by.
    pub name: String,
    /// Both are of that name.
    pub shared: bool,
    pub created_by: Option<String>,
    /// `None` for a built-in template.
    pub project: Option<ProjectId>,
    pub checkpoint: CheckpointId,
    /// Whether the checkpoint has memory. If so, it is launched directly, with no boot.
    pub has_memory: bool,
    pub saved_size: Size,
    pub spec: Spec,
    pub total_bytes: u64,
    pub created_at: Timestamp,
}

impl Version {
    pub(crate) fn new(
        name: &str,
        project: Option<&ProjectId>,
        checkpoint: &NewCheckpoint,
        spec: Spec,
        total_bytes: u64,
    ) -> Self {
        Self {
            id: warren_model::IdKind::Template.generate(),
            name: name.into(),
            shared: false,
            created_by: None,
            project: project.cloned(),
            checkpoint: checkpoint.id.clone(),
            has_memory: checkpoint.series.is_some(),
            saved_size: checkpoint.size,
            spec,
            total_bytes,
            created_at: Timestamp::from_millisecond(now()).unwrap_or_default(),
        }
    }

    pub(crate) fn event(&self, kind: EventType) -> NewEvent<'_> {
        NewEvent::new(kind, self.project.as_ref()).with("name", &*self.name).with("id", &*self.id)
    }

    pub(crate) fn source(&self) -> checkpoints::Source {
        let Config { user, workdir, env, .. } = self.spec.config.clone();
        let start = self.spec.startup.as_ref();
        let start = start.map(|it| command(&it.command, &Default::default()));
        checkpoints::Source {
            is_saving: false,
            id: self.checkpoint.clone(),
            has_memory: self.has_memory,
            template: self.name.clone(),
            size: self.saved_size,
            defaults: CommandDefaults { user, cwd: workdir, env, start },
        }
    }

    pub(super) fn parse(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.text("id")?,
            name: row.text("name")?,
            shared: row.flag("shared")?,
            created_by: row.maybe_text("created_by")?,
            project: row.maybe_id("project_id")?,
            checkpoint: row.id("checkpoint_id")?,
            has_memory: row.flag("has_memory")?,
            saved_size: row.json("size")?,
            spec: row.json("spec")?,
            total_bytes: row.number("total_bytes")?,
            created_at: row.time("created_at")?,
        })
    }
}

impl From<Version> for Template {
    fn from(
        Version { id, name, shared, created_by, spec, total_bytes, created_at, .. }: Version,
    ) -> Self {
        let Size { vcpus, memory_mib, disk_mib } = spec.size;
        Self {
            name,
            id,
            user: spec.config.user,
            workdir: spec.config.workdir,
            start_command: spec.startup.map(|startup| startup.command.argv),
            vcpus,
            memory_mib,
            disk_mib,
            stored_bytes: total_bytes,
            shared,
            created_by,
            created_at,
        }
    }
}

pub(crate) type Environment = BTreeMap<String, String>;

/// The process's own variables win over `env`.
pub(crate) fn command(process: &Process, env: &Environment) -> StartCommand {
    let Process { argv, env: own, user, cwd, timeout_s } = process.clone();
    let env = Some(env.clone().into_iter().chain(own).collect());
    StartCommand {
        cmd: argv,
        cwd: Some(cwd),
        env,
        user: Some(user),
        timeout_s: timeout_s.map(f64::from),
        ..StartCommand::default()
    }
}
