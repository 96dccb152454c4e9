//! A row of the `sandboxes` table.

use std::collections::BTreeMap;

use jiff::Timestamp;
use warren_model::{
    CheckpointId, Options, ProjectId, Result, Sandbox, SandboxId, State, Vmm, limits,
};
use warren_node_api::lifecycle::{Pause, PauseKind, Phase, StateFields};
use warren_node_api::{Ceilings, Record, SandboxState};

use super::announced::Announced;
use crate::db::{Columns, Row};

/// The values of the column `displaced`, besides 0.
pub(super) const BY_MOVE: i64 = 1;
pub(super) const BY_PRESSURE: i64 = 2;
pub(super) const BY_DAMAGE: i64 = 3;

#[derive(Clone, Debug)]
pub(crate) struct SandboxRow {
    pub id: SandboxId,
    pub project: ProjectId,
    pub name: Option<String>,
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub record: Record,
    pub node: String,
    pub vmm: Vmm,
    pub created_by: Option<String>,
    pub created_at: Timestamp,
    pub shown_checkpoint: Option<CheckpointId>,
    pub shown_kept: Option<CheckpointId>,
    /// The checkpoint that was being saved behind a rollback when the row was read.
    pub was_saving: Option<CheckpointId>,
    pub stored_generation: u32,
    pub stored_state: State,
    pub announced: Announced,
}

/// A phase is stored in `state`, `vm_id`, `displaced` (the kind of pause, or that it met damage)
/// and `rewound` (it is after a loss). Renaming a column would break running replicas.
fn parse_phase(row: &Row) -> Result<Phase> {
    let displaced = row.number("displaced")?;
    let kind = match displaced {
        BY_MOVE => PauseKind::Move,
        BY_PRESSURE => PauseKind::Pressure,
        _ => PauseKind::Ordinary,
    };
    let after_loss = row.flag("rewound")?;
    Ok(match (row.word("state")?, row.maybe_id("vm_id")?) {
        (State::Failed, Some(vm)) => Phase::Crashed { vm },
        (State::Pausing, Some(vm)) => Phase::Pausing { vm },
        (_, Some(vm)) => Phase::Running { vm },
        (State::Starting, None) => Phase::Starting(Pause { kind, after_loss }),
        (State::Failed, None) => Phase::Failed { after_loss, is_damaged: displaced == BY_DAMAGE },
        (_, None) => Phase::Paused(Pause { kind, after_loss }),
    })
}

impl SandboxRow {
    pub(super) fn parse(row: &Row) -> Result<Self> {
        let state = SandboxState::from_stored(StateFields {
            phase: parse_phase(row)?,
            reason: row.maybe_text("reason")?,
            since: row.time("since")?,
            generation: row.number("generation")?,
            size: row.json("size")?,
            checkpoint: row.id("checkpoint_id")?,
            kept_checkpoint: row.maybe_id("kept_checkpoint_id")?,
            saving: row.maybe_text("saving")?.map(|_| row.json("saving")).transpose()?,
        });
        Ok(Self {
            was_saving: state.saving.as_ref().map(|saving| saving.checkpoint.clone()),
            stored_generation: state.generation,
            stored_state: state.phase.public(),
            announced: row.word("announced")?,
            created_by: row.maybe_text("created_by")?,
            id: row.id("id")?,
            project: row.id("project_id")?,
            name: row.maybe_text("name")?,
            template: row.text("template")?,
            metadata: row.json("metadata")?,
            record: Record {
                state,
                revision: row.number("revision")?,
                // The column holds all the settings.
                settings: row.json("schedule")?,
                timeout_set_at: row.time("timeout_set_at")?,
                defaults: row.json("defaults")?,
                network: row.json("network")?,
                volumes: row.json("volumes")?,
                project: row.id("project_id")?,
                ceilings: Ceilings::default(),
                is_saving_unwanted: false,
            },
            node: row.text("node")?,
            vmm: row.word("vmm")?,
            created_at: row.time("created_at")?,
            shown_checkpoint: row.maybe_id("shown_checkpoint")?,
            shown_kept: row.maybe_id("shown_kept")?,
        })
    }

    pub(crate) fn apply(&mut self, options: &Options) -> Result<()> {
        options.check()?;
        self.name = options.name.clone().or(self.name.take());
        if let Some(metadata) = &options.metadata {
            self.metadata.clone_from(metadata);
        }
        self.record.settings = options.settings_over(self.record.settings);
        if options.timeout_s.is_some() {
            self.record.timeout_set_at = Timestamp::now();
        }
        for (name, value) in options.env.clone().unwrap_or_default() {
            match value {
                Some(value) => self.record.defaults.env.insert(name, value),
                None => self.record.defaults.env.remove(&name),
            };
        }
        limits::check_env(&self.record.defaults.env)
    }

    /// The memory that counts against its project and its node.
    pub(crate) fn reserved_mib(&self) -> u32 {
        match self.record.state.phase.public() {
            State::Starting | State::Running | State::Pausing => self.record.state.size.memory_mib,
            State::Paused | State::Failed => 0,
        }
    }
}

impl From<SandboxRow> for Sandbox {
    fn from(row: SandboxRow) -> Self {
        let expires_at = row.record.expires_at();
        let StateFields { phase, reason, generation, size, .. } = (*row.record.state).clone();
        Self {
            id: row.id,
            name: row.name,
            project_id: row.project,
            created_by: row.created_by,
            state: phase.public(),
            reason,
            generation,
            template: row.template,
            size,
            vmm: row.vmm,
            node: row.node,
            metadata: row.metadata,
            network: row.record.network,
            volumes: row.record.volumes.into_iter().map(|it| it.mount).collect(),
            settings: row.record.settings,
            checkpoint_id: row.shown_checkpoint,
            kept_checkpoint_id: row.shown_kept,
            replicated_at: None,
            created_at: row.created_at,
            expires_at,
        }
    }
}
