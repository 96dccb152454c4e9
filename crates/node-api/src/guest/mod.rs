//! Commands and files in a running VM.
//!
//! The agent is assumed hostile. Each frame from it has a size limit, each wait has a timeout
//! (except while a command is silent), and a bad reply fails only that one call.

mod agent;
mod commands;
mod details;
mod diff;
mod files;
mod gate;
mod mounts;
mod recording;
mod remote;
#[cfg(test)]
mod tests;
mod tunnel;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use jiff::Timestamp;
use warren_model::{Code, Exit, Result, SandboxMetrics};
use warren_protocol::Request;

use self::agent::Exchange;
pub use self::agent::{Agent, AgentConnector, ConnectionPurpose, Counters, OpenConnection, Stream};
pub use self::commands::{Event, Events};
pub use self::diff::{Binaries, Comparison, Exclusions};
pub use self::files::{ByteStream, Target};
pub use self::gate::{GuestEndpoint, GuestGate};
use self::gate::{SESSION_LIMIT, Session};
pub use self::recording::CodeStep;
pub use self::remote::GuestInfo;
pub use self::tunnel::Tunnel;
use crate::{LastStep, Waking};

/// One caller's session with a VM. The sandbox is not idle while this, or a stream from it, exists.
#[derive(Clone)]
pub struct Guest {
    endpoint: Arc<GuestEndpoint>,
    notice: Option<String>,
    session: Arc<Session>,
    key_id: Option<String>,
    last_step: LastStep,
}

fn exit(
    warren_protocol::Exit { code, signal, timed_out, out_of_memory }: warren_protocol::Exit,
) -> Exit {
    Exit { exit_code: code, signal, timed_out, out_of_memory }
}

impl Guest {
    fn new(endpoint: Arc<GuestEndpoint>, notice: Option<String>, session: Session) -> Self {
        let (key_id, last_step) = Default::default();
        Self { endpoint, notice, session: Arc::new(session), key_id, last_step }
    }

    pub fn generation(&self) -> u32 {
        self.endpoint.generation
    }

    /// What a crash has done to the sandbox, unless an earlier command has consumed the notice.
    pub fn notice(&self) -> Option<String> {
        self.notice.clone()
    }

    /// The variables that every command gets.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.endpoint.defaults.env
    }

    pub async fn metrics(&self) -> Result<SandboxMetrics> {
        let status = self.endpoint.agent.status().await?;
        let counters = self.endpoint.agent.counters();
        Ok(SandboxMetrics {
            measured_at: Timestamp::now(),
            vcpus: self.endpoint.size.vcpus,
            cpu_seconds: counters.cpu.as_secs_f64(),
            memory_total_bytes: status.memory_total_bytes,
            memory_used_bytes: status.memory_used_bytes,
            memory_cache_bytes: status.memory_cache_bytes,
            disk_total_bytes: status.disk_total_bytes,
            disk_used_bytes: status.disk_used_bytes,
            network_sent_bytes: counters.sent_bytes,
            network_received_bytes: counters.received_bytes,
            running_commands: status.running_commands,
        })
    }

    async fn ask(&self, request: &Request) -> Result<Exchange> {
        self.endpoint.agent.ask(request).await
    }

    /// As `ask`, for a request that changes the sandbox and so calls for a checkpoint.
    async fn change(&self, request: &Request) -> Result<Exchange> {
        self.ask_on(ConnectionPurpose::Change, request).await
    }

    async fn ask_on(&self, purpose: ConnectionPurpose, request: &Request) -> Result<Exchange> {
        self.session.note(purpose);
        self.endpoint.agent.ask_on(purpose, request).await
    }
}

impl Guest {
    /// A guest whose use no sandbox counts as activity. `vm` is dropped with the last of its streams.
    pub fn ungated(endpoint: GuestEndpoint, vm: impl Any + Send + Sync) -> Self {
        Self::new(Arc::new(endpoint), None, Session::Ungated { _vm: Box::new(vm) })
    }
}

impl GuestGate {
    /// `None` while the gate is closed.
    pub fn enter(self: Arc<Self>, waking: Waking) -> Option<Result<Guest>> {
        let (endpoint, notice) = {
            let mut state = self.0.lock();
            let endpoint = state.endpoint.clone()?;
            if waking == Waking::NeverAndUncounted {
                return Some(Ok(Guest::new(
                    endpoint,
                    None,
                    Session::Ungated { _vm: Box::new(()) },
                )));
            }
            if state.sessions >= SESSION_LIMIT {
                return Some(Err(Code::TooManyRequests.because(format!(
                    "the sandbox has {SESSION_LIMIT} requests and streams open; close some"
                ))));
            }
            state.sessions += 1;
            (endpoint, state.notice.clone())
        };
        let session = Session::Sandbox { gate: self, changing: AtomicBool::new(false) };
        Some(Ok(Guest::new(endpoint, notice, session)))
    }
}
