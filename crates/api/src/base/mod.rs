//! What the front ends share. It imports none of them, and they do not import each other.

mod cell_step;
pub(crate) mod domain;
pub(crate) mod download;
pub(crate) mod extract;
pub(crate) mod forward;
pub(crate) mod interpreter;
pub(crate) mod metrics;
pub(crate) mod origin;
pub(crate) mod permissions;
pub(crate) mod problem;
pub(crate) mod range;
pub(crate) mod request_guard;
pub(crate) mod settings;
pub(crate) mod telemetry;
pub(crate) mod tokens;
