//! Ways into a sandbox, as it is or as it was, for commands and files.

use warren_model::{Diff, Result, State};
use warren_node::{Guest, Target, Waking};

use crate::{Control, Selected};

impl Control {
    /// Wakes the sandbox if it is paused, `waking` allows it, and it has `auto_resume`.
    pub async fn guest(&self, selected: &Selected, waking: Waking) -> Result<Guest> {
        let guest = self.node.guest(selected.id(), waking).await?;
        selected.check_generation(guest.generation())?;
        Ok(guest)
    }

    /// For the holder of a token, whom the caller has checked. It needs no database while the
    /// sandbox runs.
    pub async fn guest_by_id(&self, sandbox: &str, waking: Waking) -> Result<Guest> {
        self.node.guest(sandbox, waking).await
    }

    /// A throwaway VM with the files of one of the sandbox's checkpoints, and nothing running.
    pub async fn guest_at(&self, selected: &Selected, checkpoint: &str) -> Result<Guest> {
        let checkpoint = self.checkpoint_in_tree(selected, checkpoint).await?.id;
        let [guest] = self.host.inspect([&checkpoint], &selected.row.record.defaults).await?;
        Ok(guest)
    }

    /// Without `to`, compares with the sandbox as it is now, which wakes nothing.
    pub async fn diff(
        &self,
        selected: &Selected,
        from: &str,
        to: Option<&str>,
        root: Target,
    ) -> Result<Diff> {
        let record = &selected.row.record;
        let from = self.checkpoint_in_tree(selected, from).await?.id;
        let to = match to {
            Some(to) => Some(self.checkpoint_in_tree(selected, to).await?.id),
            None => {
                (record.standing.state == State::Paused).then(|| record.standing.checkpoint.clone())
            }
        };
        let [before, after] = match to {
            Some(to) => self.host.inspect([&from, &to], &record.defaults).await?,
            None => {
                let after = self.guest(selected, Waking::Allowed).await?;
                let [before] = self.host.inspect([&from], &record.defaults).await?;
                [before, after]
            }
        };
        warren_node::diff(&before, &after, root).await
    }
}
