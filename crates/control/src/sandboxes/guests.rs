//! Opens a sandbox's guest, live or at a checkpoint, for commands and files.

use std::sync::Arc;

use warren_model::{CheckpointId, Code, Result, SandboxId};
use warren_node_api::{Guest, NodeApi, Waking};

use super::Sandboxes;
use crate::Selected;
use crate::fleet::choice::PlacementRequest;
use crate::fleet::intent::Intent;

impl Sandboxes {
    /// Wakes the sandbox if it is paused, `waking` allows it, and it has `auto_resume`.
    pub async fn guest(&self, selected: &Selected, waking: Waking) -> Result<Guest> {
        let guest =
            self.guest_by_id(selected.id(), waking, Some(&selected.caller.identity)).await?;
        selected.check_generation(guest.generation()).map(|()| guest)
    }

    /// Does no authorisation: the caller must have checked a token. It needs no database while the
    /// sandbox runs.
    pub async fn guest_by_id(
        &self,
        sandbox: &SandboxId,
        waking: Waking,
        key_id: Option<&str>,
    ) -> Result<Guest> {
        let open = |api: Arc<dyn NodeApi>| async move { api.guest(sandbox, waking, key_id).await };
        Ok(self.fleet.call_node(sandbox, Intent::Access(waking), open).await?.for_key(key_id))
    }

    /// A throwaway VM with the files of one of the sandbox's checkpoints, and nothing running.
    pub async fn guest_at(&self, selected: &Selected, checkpoint: &str) -> Result<Guest> {
        let checkpoint = self.checkpoint_in_tree(selected, checkpoint).await?.id;
        let [guest] = self.inspect(selected, [checkpoint]).await?;
        Ok(guest)
    }

    pub(super) async fn inspect<const N: usize>(
        &self,
        selected: &Selected,
        checkpoints: [CheckpointId; N],
    ) -> Result<[Guest; N]> {
        let api = self.fleet.place(&PlacementRequest::to_read(&checkpoints)).await?.api;
        let guests =
            api.inspect(&selected.row.project, &checkpoints, &selected.row.record.defaults).await?;
        guests.try_into().map_err(|_| Code::Internal.because("a throwaway VM went missing"))
    }
}
