//! The mounts of a build's step.

use warren_model::Result;
use warren_protocol::{Mount, Request};

use super::Guest;

impl Guest {
    pub async fn mount(&self, mounts: Vec<Mount>) -> Result<()> {
        self.change(&Request::Mount { mounts }).await?.done().await
    }

    /// Also erases what was staged for them.
    pub async fn unmount(&self) -> Result<()> {
        self.change_tree(Request::Unmount).await?.done().await
    }
}
