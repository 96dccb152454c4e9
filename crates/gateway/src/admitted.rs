//! A connection that the policy has admitted.

use std::sync::Arc;

use http::request::Parts;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use warren_model::Outside;

use crate::log::Kind;
use crate::name::Target;
use crate::policy::Grant;
use crate::sandbox::{Registration, Sandbox};
use crate::stream::Stream;
use crate::verdict::Verdict;

/// Of a request's method and of its path, as they are reported.
const REPORTED_CHARS: usize = 256;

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

    /// Reports a request, unless its method only reads. The query is left out, as it may hold a token.
    pub(crate) fn report_request(&self, head: &Parts) {
        if !head.method.is_safe() {
            let start = |text: &str| Some(text.chars().take(REPORTED_CHARS).collect());
            let (method, path) = (start(head.method.as_str()), start(head.uri.path()));
            self.sandbox.report(&Outside { method, path, ..self.outside() });
        }
    }

    /// Reports the connection now, and again whenever the guest sends, which may be in a later step.
    pub(crate) fn uninspected(&self, guest: Stream) -> Stream {
        let (sandbox, outside) = (self.sandbox.clone(), self.outside());
        sandbox.report(&outside);
        Stream::new(InspectReader::new(guest, move |bytes| {
            if !bytes.is_empty() {
                sandbox.report(&outside);
            }
        }))
    }

    fn outside(&self) -> Outside {
        Outside {
            host: self.target.host.to_string(),
            port: self.target.port,
            method: None,
            path: None,
        }
    }
}
