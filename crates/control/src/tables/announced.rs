//! Which event a change of a sandbox's state makes.
//!
//! `starting` and `pausing` make none, and a failure leads back from them. So a new state is
//! compared with the last that was announced, and not with the one before it.

use serde::{Deserialize, Serialize};
use warren_model::{EventType, State};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Announced {
    New,
    Running,
    Paused,
    /// It has lost its VM, and has not run since.
    Crashed,
    Failed,
}

impl Announced {
    /// `is_rewound` says that the generation has risen. `None` if there is no news.
    pub(super) fn next(
        self,
        (before, now): (State, State),
        is_rewound: bool,
    ) -> Option<(Self, EventType)> {
        Some(match (self, now) {
            (Self::Failed, State::Failed) if !is_rewound => return None,
            (_, State::Failed) => (Self::Failed, EventType::SandboxFailed),
            (_, State::Running) if is_rewound => (Self::Running, EventType::SandboxRolledBack),
            (_, _) if is_rewound => (Self::Crashed, EventType::SandboxCrashed),

            (Self::New, State::Running) => (Self::Running, EventType::SandboxStarted),
            (Self::Crashed, State::Running) => (Self::Running, EventType::SandboxRecovered),
            (Self::Paused | Self::Failed, State::Running) => {
                (Self::Running, EventType::SandboxResumed)
            }
            (Self::Running | Self::Crashed | Self::Failed, State::Paused) if before != now => {
                (Self::Paused, EventType::SandboxPaused)
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use warren_model::State::*;

    use super::*;

    /// Each state comes with its generation.
    fn events(states: &[(State, u32)]) -> String {
        let (mut announced, mut before, mut names) = (Announced::New, (Starting, 1), Vec::new());
        for &now in states {
            if let Some((next, kind)) = announced.next((before.0, now.0), now.1 > before.1) {
                announced = next;
                names.push(kind.name().trim_start_matches("sandbox."));
            }
            before = now;
        }
        names.join(" ")
    }

    #[test]
    fn a_pause_or_a_resume_that_fails_makes_no_event() {
        let states =
            [Running, Pausing, Running, Pausing, Paused, Starting, Paused, Starting, Running];
        assert_eq!(events(&states.map(|state| (state, 1))), "started paused resumed");
    }

    #[test]
    fn a_rollback_is_told_from_a_crash() {
        let paused_then_rolled_back = [(Running, 1), (Paused, 1), (Starting, 1), (Running, 2)];
        assert_eq!(events(&paused_then_rolled_back), "started paused rolled_back");
        let crashes = [(Running, 1), (Starting, 2), (Running, 2), (Failed, 3), (Failed, 3)];
        assert_eq!(events(&crashes), "started crashed recovered failed");
    }
}
