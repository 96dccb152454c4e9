//! Finds the two states that a diff compares, and opens their files.

use warren_model::{CheckpointId, Code, Result, State};
use warren_node_api::{Guest, Waking};

use super::Sandboxes;
use crate::Selected;
use crate::tables::sandboxes;

/// What to compare. Without `to`, the later state is the sandbox as it is now.
pub enum Span {
    /// From the sandbox's start, if `from` is absent.
    Between {
        from: Option<String>,
        to: Option<String>,
    },
    SinceStep {
        n: u64,
        to: Option<String>,
    },
    Step(u64),
}

enum Side {
    Saved(CheckpointId),
    Live(Box<Selected>),
}

impl Side {
    /// A paused sandbox is read from its checkpoint, and is not woken.
    fn present(selected: Selected) -> Self {
        let state = &selected.row.record.state;
        match state.phase.public() {
            State::Paused => Self::Saved(state.checkpoint.clone()),
            _ => Self::Live(selected.into()),
        }
    }
}

impl Sandboxes {
    /// The earlier state and the later. `None` for a step that changed no file.
    pub async fn open_span(&self, selected: &Selected, span: Span) -> Result<Option<[Guest; 2]>> {
        let sides = match span {
            Span::Between { from: Some(from), to } => {
                [self.side(selected, Some(&from)).await?, self.side(selected, to.as_deref()).await?]
            }
            Span::Between { from: None, to } => {
                let origin = sandboxes::origin(&mut *self.db.read().await?, selected.id()).await?;
                let start = self.kept_state(selected, Some(&origin), "the sandbox's start").await?;
                [Side::Saved(start.id), self.side(selected, to.as_deref()).await?]
            }
            Span::SinceStep { n, to } => {
                let before =
                    self.state_before(selected, &self.settled_step(selected, n).await?).await?;
                [Side::Saved(before.id), self.side(selected, to.as_deref()).await?]
            }
            Span::Step(n) => {
                let row = self.settled_step(selected, n).await?;
                let after = match row.step.ended_at {
                    None => Side::present(selected.clone()),
                    Some(_) if !row.step.changed => return Ok(None),
                    Some(_) => {
                        let (after, what) =
                            (row.record.after.as_ref(), format!("the state after step {n}"));
                        Side::Saved(self.kept_state(selected, after, &what).await?.id)
                    }
                };
                [Side::Saved(self.state_before(selected, &row).await?.id), after]
            }
        };
        Ok(Some(match sides {
            [Side::Saved(from), Side::Saved(to)] => self.inspect(selected, [from, to]).await?,
            [from, to] => {
                tokio::try_join!(self.open(selected, from), self.open(selected, to))?.into()
            }
        }))
    }

    /// A checkpoint in the sandbox's tree, else one in the project, else another sandbox.
    async fn side(&self, selected: &Selected, reference: Option<&str>) -> Result<Side> {
        let Some(reference) = reference else { return Ok(Side::present(selected.clone())) };
        for among in [selected.checkpoints(), selected.caller.checkpoints()] {
            match self.db.saved_checkpoint(among, reference).await {
                Err(error) if error.code == Code::CheckpointNotFound => {}
                found => return Ok(Side::Saved(found?.1.id)),
            }
        }
        match self.select(&selected.caller, reference, None).await {
            Err(error) if error.code == Code::SandboxNotFound => Err(Code::CheckpointNotFound
                .because(format!("there is no checkpoint or sandbox {reference:?}"))),
            other => other.map(Side::present),
        }
    }

    async fn open(&self, selected: &Selected, side: Side) -> Result<Guest> {
        match side {
            Side::Saved(checkpoint) => self.inspect(selected, [checkpoint]).await.map(|[it]| it),
            Side::Live(sandbox) => self.guest(&sandbox, Waking::Allowed).await,
        }
    }
}
