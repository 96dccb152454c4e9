//! Who is asking, and what their key allows.

use serde::{Deserialize, Serialize};
use warren_model::{Code, Key, ProjectId, Result, SandboxId};

use crate::tables::checkpoints::Among;

/// The holder of a valid key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    pub key: Key,
}

impl Caller {
    pub fn require_admin(&self) -> Result<()> {
        self.key
            .admin
            .then_some(())
            .ok_or_else(|| Code::Forbidden.because("this needs an admin key"))
    }

    pub fn require_whole_project(&self, action: &str) -> Result<()> {
        match self.key.sandbox_id {
            Some(_) => Err(Code::Forbidden
                .because(format!("a key that is limited to one sandbox cannot {action}"))),
            None => Ok(()),
        }
    }

    pub(crate) fn may_see(&self, project: &ProjectId, sandbox: &SandboxId) -> bool {
        self.key.project_id == *project
            && self.key.sandbox_id.as_ref().is_none_or(|only| only == sandbox)
    }

    pub(crate) fn checkpoints(&self) -> Among<'_> {
        self.key.sandbox_id.as_ref().map_or(Among::Project(&self.key.project_id), Among::Own)
    }

    /// A key that is limited to one sandbox sees only the built-in templates.
    pub(crate) fn templates(&self) -> Option<&ProjectId> {
        self.key.sandbox_id.is_none().then_some(&self.key.project_id)
    }
}
