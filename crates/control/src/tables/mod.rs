//! The SQL, one module for each table. Callers choose the transaction.

pub(crate) mod announced;
pub(crate) mod approvals;
pub(crate) mod boots;
pub(crate) mod build_logs;
pub(crate) mod build_steps;
pub(crate) mod checkpoints;
pub(crate) mod decisions;
pub(crate) mod events;
pub(crate) mod history;
pub(crate) mod holdings;
pub(crate) mod labels;
pub(crate) mod name_maps;
pub(crate) mod nodes;
pub(crate) mod objects;
pub(crate) mod operations;
pub(crate) mod pruning;
pub(crate) mod quotas;
pub(crate) mod replicas;
pub(crate) mod replication;
pub(crate) mod sandbox_row;
pub(crate) mod sandboxes;
pub(crate) mod steps;
pub(crate) mod storage;
pub(crate) mod template_version;
pub(crate) mod templates;
mod thinning;
pub(crate) mod uploads;
pub(crate) mod usage;
pub(crate) mod volumes;
pub(crate) mod webhooks;

use warren_model::{Code, Error};

/// The refusal that a member gets for what a colleague made.
pub(crate) fn made_by_another(what: &str, created_by: Option<&str>) -> Error {
    let maker = created_by.map_or("another key".into(), |key| format!("the key {key}"));
    Code::Forbidden.because(format!("{maker} made that {what}; ask its holder, or an owner"))
}
