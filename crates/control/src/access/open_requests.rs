//! The requests that this process is serving, so that each can be ended along with its key.

use std::collections::HashMap;
use std::sync::Weak;
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use warren_model::ProjectId;

/// Keyed by the id of the requests' `Principal`.
#[derive(Default)]
pub(super) struct OpenRequests(pub Mutex<HashMap<String, Watched>>);

pub(super) struct Watched {
    pub project: ProjectId,
    pub last_used: Instant,
    pub requests: Vec<Weak<CancellationToken>>,
}
