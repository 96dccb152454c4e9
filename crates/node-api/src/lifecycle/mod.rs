//! A sandbox's lifecycle, as a state machine with no I/O.
//!
//! [`next`] takes a state and an [`Input`], and gives the next state and at most one [`Effect`].
//! The caller stores that state, carries the effect out, and reports what came of it as another
//! input. If the effect fails, the caller goes back to the state that it had. A [`SandboxState`]
//! can be read but not edited, so no other code can change one.
//!
//! docs/architecture.md has a picture of the phases.

mod inputs;
mod state;
#[cfg(test)]
mod tests;
mod transition;

pub use self::inputs::{CrashedDisk, Effect, Input, Kept, LaunchPlan, PausePlan};
pub use self::state::{Pause, PauseKind, Phase, SandboxState, Saving, StateFields};
pub use self::transition::{CRASH_LIMIT, CRASH_WINDOW, next};
