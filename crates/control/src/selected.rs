//! Proof that a caller may use a sandbox. Every request about one sandbox starts from it.

use warren_model::{Result, Sandbox, SandboxId};
use warren_node_api::{Request, Submission};

use crate::Caller;
use crate::tables::checkpoints::Among;
use crate::tables::sandbox_row::SandboxRow;
use crate::tables::steps::Of;

/// A sandbox that a caller may use, as it stood when it was selected.
#[derive(Clone, Debug)]
pub struct Selected {
    pub(crate) row: SandboxRow,
    pub(crate) caller: Caller,
    pub(crate) demanded_generation: Option<u32>,
}

impl Selected {
    pub fn id(&self) -> &SandboxId {
        &self.row.id
    }

    pub fn generation(&self) -> u32 {
        self.row.record.state.generation
    }

    pub fn sandbox(&self) -> Sandbox {
        self.caller.view_of(self.row.clone().into())
    }

    pub(crate) fn checkpoints(&self) -> Among<'_> {
        if self.caller.key.sandbox_id.is_some() {
            Among::Own(self.id())
        } else {
            Among::Tree(self.id())
        }
    }

    pub(crate) fn steps(&self) -> Of<'_> {
        Of { sandbox: self.id(), only_own: self.caller.key.sandbox_id.is_some() }
    }

    pub(crate) fn submission(&self, request: Request) -> Submission {
        Submission { generation: self.demanded_generation, ..request.into() }
            .for_key(Some(&self.caller.identity))
    }

    pub(crate) fn check_generation(&self, actual: u32) -> Result<()> {
        Submission::check_generation(self.demanded_generation, actual)
    }
}
