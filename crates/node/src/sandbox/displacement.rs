//! Changing nodes: a pause at one, which the first request at the next undoes.

use jiff::Timestamp;
use warren_model::{Code, Result, State};

use super::Task;
use crate::{Contents, Request, Standing};

impl Task {
    pub(super) async fn evict(&mut self) -> Result<()> {
        let reason = Some("it was moved with its memory, since its node was drained".into());
        let paused = Standing { reason, displaced: true, ..self.standing() };
        self.pause_as(paused, Contents::DiskAndMemory, None).await
    }

    /// To its user a displaced sandbox is running, so it must be before `request` is weighed.
    pub(super) async fn settle_displacement(&mut self, request: &Request) -> Result<()> {
        let standing = self.standing();
        if !standing.displaced || standing.state != State::Paused {
            return Ok(());
        }
        let staying = Standing { displaced: false, ..standing.clone() };
        match request {
            Request::Pause(_) => return self.commit(staying, None, None).await,
            _ if request.stops() => return Ok(()),
            _ => {}
        }
        let wanted = Standing { since: Timestamp::now(), ..standing };
        match self.launch_as(wanted, Contents::DiskAndMemory, None).await {
            Err(error) if !error.code.retryable() || error.code == Code::VmFailed => {
                let why = staying.reason.clone().unwrap_or_default();
                let reason = Some(format!("{why}, but it did not launch: {error}"));
                self.commit(Standing { reason, ..staying }, None, None).await
            }
            launched => launched,
        }
    }
}
