//! What a request wants of a sandbox's node.

use warren_model::State;
use warren_node_api::lifecycle::Input;
use warren_node_api::{Contents, Record, Request, SandboxState, Waking};

use super::choice::PlacementRequest;

#[derive(Clone, Copy)]
pub(crate) enum Intent<'a> {
    Submission(&'a Request),
    /// Opens the guest. This needs no database while the sandbox runs.
    Access(Waking),
    /// Reads what the node has kept, such as the network log, and launches nothing.
    Look,
}

impl Intent<'_> {
    /// What a node needs in order to serve this intent.
    pub(crate) fn placement(self, state: &SandboxState) -> PlacementRequest {
        let (checkpoint, size) = (state.checkpoint.clone(), state.size);
        let (loads, size) = match self {
            Self::Submission(Request::Resume { contents: Contents::DiskOnly, size: new }) => {
                (None, Some(new.unwrap_or(size)))
            }
            Self::Submission(Request::Rollback { checkpoint, .. }) => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Submission(Request::Start | Request::Resume { .. }) | Self::Access(_) => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Submission(request) if state.phase.is_moving() && !request.stops() => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Submission(_) | Self::Look => (None, None),
        };
        PlacementRequest { size, loads, reads: vec![checkpoint], beside: None }
    }

    /// Whether the node's capacity must be checked first. An access seldom launches a VM and must
    /// be quick, so it skips the check.
    pub(crate) fn needs_room(self) -> bool {
        matches!(self, Self::Submission(Request::Resume { .. }))
    }

    /// Whether the intent needs no VM for a paused sandbox, and so is no reason to move it.
    pub(crate) fn leaves_alone(self, record: &Record) -> bool {
        let is_idle = match self {
            Self::Look | Self::Submission(Request::Pause(_)) => true,
            Self::Submission(Request::Refresh) => !record.has_expired(),
            Self::Access(waking) => {
                let asked = record.next(Input::Request(Request::Access(waking)));
                !matches!(asked, Ok((_, Some(_))))
            }
            Self::Submission(_) => false,
        };
        is_idle && record.state.phase.public() == State::Paused && !record.state.phase.is_moving()
    }
}
