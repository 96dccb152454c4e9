//! A connection that the policy has admitted.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::log::Kind;
use crate::name::Target;
use crate::policy::Grant;
use crate::sandbox::{Registration, Sandbox};
use crate::verdict::Verdict;

pub(crate) struct Connection {
    pub sandbox: Arc<Sandbox>,
    pub target: Target,
    /// The grant from when the connection was opened. A later policy does not update it.
    pub grant: Grant,
    pub registration: Registration,
    pub closing: CancellationToken,
}

impl Connection {
    pub(crate) fn record(&self, kind: Kind, verdict: &Verdict) {
        self.sandbox.record(kind, &self.target, verdict);
    }
}
