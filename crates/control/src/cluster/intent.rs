//! What a request wants of a sandbox's node.

use warren_model::State;
use warren_node::{Contents, Record, Request, Standing, Waking};

use crate::fleet::Wish;

#[derive(Clone, Copy)]
pub(crate) enum Intent<'a> {
    Order(&'a Request),
    /// For a sandbox that is running, it needs no database.
    Visit(Waking),
    /// Reads what the node has kept, and launches nothing.
    Look,
}

impl Intent<'_> {
    /// What a node needs in order to carry it out.
    pub(super) fn wish(self, standing: &Standing) -> Wish {
        let (checkpoint, size) = (standing.checkpoint.clone(), standing.size);
        let (loads, size) = match self {
            Self::Order(Request::Resume { contents: Contents::DiskOnly, size: new }) => {
                (None, Some(new.unwrap_or(size)))
            }
            Self::Order(Request::Rollback { checkpoint, .. }) => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Order(Request::Start | Request::Resume { .. }) | Self::Visit(_) => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Order(request) if standing.displaced && !request.stops() => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Order(_) | Self::Look => (None, None),
        };
        Wish { size, loads, reads: vec![checkpoint], beside: None }
    }

    /// Whether it asks for a launch that the sandbox's node was not chosen for. A visit seldom does,
    /// and must be quick, so it is simply tried.
    pub(super) fn needs_room(self) -> bool {
        matches!(self, Self::Order(Request::Resume { .. }))
    }

    /// Whether it would leave the sandbox paused and as it is, and so is no reason to move it.
    pub(super) fn leaves_alone(self, record: &Record) -> bool {
        let is_idle = match self {
            Self::Look | Self::Order(Request::Pause(_)) => true,
            Self::Order(Request::Refresh) => !record.has_expired(),
            Self::Visit(waking) => waking != Waking::Allowed || !record.wakes_on_request(),
            Self::Order(_) => false,
        };
        is_idle && record.standing.state == State::Paused && !record.standing.displaced
    }
}
