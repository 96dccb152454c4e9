//! The SQL, one module for each table. Callers choose the transaction.

pub(crate) mod announced;
pub(crate) mod boots;
pub(crate) mod build_logs;
pub(crate) mod build_steps;
pub(crate) mod checkpoints;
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
pub(crate) mod webhooks;
