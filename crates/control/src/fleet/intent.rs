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

    /// Whether the intent would leave a paused sandbox unchanged, and so is no reason to move it.
    pub(crate) fn leaves_alone(self, record: &Record) -> bool {
        let is_idle = match self {
            Self::Look => true,
            // It would turn a pause that the host chose into the user's own.
            Self::Submission(Request::Pause(_)) => record.state.phase.is_retained(),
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

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use warren_node_api::lifecycle::{Pause, PauseKind, Phase, StateFields};

    use super::*;

    fn paused(kind: PauseKind) -> Record {
        let new = SandboxState::new("cp".into(), Default::default(), Timestamp::UNIX_EPOCH);
        let phase = Phase::Paused(Pause { kind, after_loss: false });
        Record {
            state: SandboxState::from_stored(StateFields { phase, ..(*new).clone() }),
            revision: 0,
            settings: Default::default(),
            timeout_set_at: Timestamp::UNIX_EPOCH,
            defaults: Default::default(),
            network: Default::default(),
            project: Default::default(),
            ceilings: Default::default(),
        }
    }

    #[test]
    fn a_request_to_pause_needs_no_node_only_if_the_pause_is_ordinary_already() {
        let pause = Intent::Submission(&Request::Pause(Contents::DiskAndMemory));
        assert!(pause.leaves_alone(&paused(PauseKind::Ordinary)));
        assert!(!pause.leaves_alone(&paused(PauseKind::Pressure)));
        assert!(!pause.leaves_alone(&paused(PauseKind::Move)));
    }
}
