//! A guest on another machine: control speaks to its agent through the node.

use std::any::Any;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use warren_model::{Error, Interruption, Result, Size};

use super::Guest;
use crate::{
    Agent, AgentConnector, CommandDefaults, ConnectionPurpose, Counters, GuestEndpoint,
    StepRecorder, Stream,
};

/// What a control replica needs, besides a connector, to build a [`Guest`] for a remote VM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GuestInfo {
    generation: u32,
    size: Size,
    defaults: CommandDefaults,
    notice: Option<String>,
    pub counters: Counters,
    #[serde(default)]
    has_history: bool,
}

impl Guest {
    pub fn info(&self) -> GuestInfo {
        let GuestEndpoint { agent, generation, size, defaults, recorder, .. } = &*self.endpoint;
        let (generation, size, defaults) = (*generation, *size, defaults.clone());
        let (notice, counters) = (self.notice(), agent.counters());
        GuestInfo { generation, size, defaults, notice, counters, has_history: recorder.is_some() }
    }

    /// Connects to the agent for a replica. Keep the returned guard while the stream is open.
    pub async fn open(
        &self,
        purpose: ConnectionPurpose,
    ) -> Result<(Box<dyn Stream>, impl Any + Send + use<>)> {
        let permit = (purpose == ConnectionPurpose::Tunnel)
            .then(|| self.endpoint.admit_tunnel())
            .transpose()?;
        self.session.note(purpose);
        Ok((self.endpoint.agent.connect(purpose).await?, permit))
    }

    /// Resolves when the VM stops serving this guest, with the reason and any error for its calls.
    pub async fn interruption(&self) -> (Interruption, Option<Error>) {
        self.endpoint.agent.clone().interrupted().await;
        (
            self.endpoint.agent.interruption().unwrap_or(Interruption::Lost),
            self.endpoint.agent.cause(),
        )
    }

    /// A guest on another node. If `ended` resolves, its calls and streams are interrupted. `ended`
    /// is dropped with the last of the guest's streams.
    pub fn remote(
        GuestInfo { generation, size, defaults, notice, has_history, .. }: GuestInfo,
        relay: Arc<impl AgentConnector + StepRecorder + 'static>,
        ended: impl Future<Output = (Interruption, Option<Error>)> + Send + 'static,
    ) -> Self {
        let (agent, returned) = (Agent::new(relay.clone()), CancellationToken::new());
        let mut endpoint = GuestEndpoint::new(agent.clone(), generation, size, defaults);
        if has_history {
            endpoint = endpoint.recorded_by(relay);
        }
        let watching = async move {
            match ended.await {
                (_, Some(cause)) => agent.interrupt_with(cause),
                (reason, None) => agent.interrupt(reason),
            }
        };
        tokio::spawn(returned.clone().run_until_cancelled_owned(watching));
        Self { notice, ..Self::ungated(endpoint, returned.drop_guard()) }
    }
}
