//! Lending a guest to another machine, which speaks to its agent through this one.

use std::any::Any;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use warren_model::{Error, Interruption, Result, Size};

use super::{Agent, Counters, Errand, Guest, Line, Stream, Wire};
use crate::Defaults;

/// All that a borrower needs besides a wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    generation: u32,
    size: Size,
    defaults: Defaults,
    #[serde(default)]
    notice: Option<String>,
    pub counters: Counters,
}

impl Guest {
    pub fn terms(&self) -> Terms {
        let Line { agent, generation, size, defaults, .. } = &*self.line;
        let (generation, size, defaults) = (*generation, *size, defaults.clone());
        Terms { generation, size, defaults, notice: self.notice(), counters: agent.counters() }
    }

    /// A connection to the agent for a borrower, and what to keep for as long as it is open.
    pub async fn open(&self, errand: Errand) -> Result<(Box<dyn Stream>, impl Any + Send + use<>)> {
        let seat = (errand == Errand::Tunnel).then(|| self.line.admit_tunnel()).transpose()?;
        self.visit.note(errand);
        Ok((self.line.agent.connect(errand).await?, seat))
    }

    /// Yields when the VM has stopped serving this guest, with the error for its calls if there is one.
    pub async fn interruption(&self) -> (Interruption, Option<Error>) {
        self.line.agent.clone().interrupted().await;
        (self.line.agent.interruption().unwrap_or(Interruption::Lost), self.line.agent.cause())
    }

    /// `loan` is dropped with the last of the guest's streams, and interrupts them if it ends first.
    pub fn borrowed(
        Terms { generation, size, defaults, notice, .. }: Terms,
        wire: Arc<dyn Wire>,
        loan: impl Future<Output = (Interruption, Option<Error>)> + Send + 'static,
    ) -> Self {
        let (agent, returned) = (Agent::new(wire), CancellationToken::new());
        let line = Line::new(agent.clone(), generation, size, defaults);
        let watching = async move {
            match loan.await {
                (_, Some(cause)) => agent.interrupt_with(cause),
                (reason, None) => agent.interrupt(reason),
            }
        };
        tokio::spawn(returned.clone().run_until_cancelled_owned(watching));
        Self { notice, ..Self::throwaway(line, returned.drop_guard()) }
    }
}
