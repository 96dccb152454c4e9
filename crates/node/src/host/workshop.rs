//! The VMs in which templates are built and booted. They belong to no sandbox.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use warren_gateway::Network;
use warren_model::{Code, Error, Interruption, Result, Size};

use super::errors::{Explain, blocking};
use super::machine::{COMMON_PROGRAMS, RealMachine};
use super::{Host, capture, launch};
use crate::guest::Line;
use crate::machines::{Launch, Machine, Machines, Role, Then};
use crate::{Captured, Contents, Defaults, Guest};

type Order = (Contents, oneshot::Sender<Result<Captured>>);

/// Dropping it ends the VM, also in the middle of a call.
pub struct Workshop {
    pub guest: Guest,
    orders: mpsc::Sender<Order>,
}

impl Workshop {
    /// The VM runs on.
    pub async fn capture_disk(&self) -> Result<Captured> {
        self.capture(Contents::DiskOnly).await
    }

    /// Warms the VM, captures it with its memory, and ends it.
    pub async fn finish(self) -> Result<Captured> {
        self.capture(Contents::DiskAndMemory).await
    }

    async fn capture(&self, contents: Contents) -> Result<Captured> {
        let (reply, captured) = oneshot::channel();
        self.orders.send((contents, reply)).await.map_err(lost)?;
        captured.await.map_err(lost)?
    }
}

fn lost<Cause>(_: Cause) -> Error {
    Code::VmFailed.because("the template's VM was lost")
}

impl Host {
    /// Boots a checkpoint's disk.
    pub async fn workshop(
        self: &Arc<Self>,
        disk: &str,
        size: Size,
        network: Option<Network>,
    ) -> Result<Workshop> {
        let (reply, workshop) = oneshot::channel();
        self.background.spawn(self.clone().keep_workshop(disk.into(), size, network, reply));
        workshop.await.map_err(lost)?
    }

    /// In a task of its own, so that a caller who is cancelled leaves no VM behind.
    async fn keep_workshop(
        self: Arc<Self>,
        disk: String,
        size: Size,
        network: Option<Network>,
        reply: oneshot::Sender<Result<Workshop>>,
    ) {
        let mut machine = match self.launch_online(&disk, size, network).await {
            Ok(machine) => machine,
            Err(error) => return drop(reply.send(Err(error))),
        };
        let (agent, defaults) = (machine.agent().fresh(), Defaults::default());
        let line = Line::new(agent.clone(), 0, machine.size(), defaults);
        let (orders, mut queue) = mpsc::channel(1);
        let _ = reply.send(Ok(Workshop { guest: Guest::throwaway(line, ()), orders }));
        let last = loop {
            let order = tokio::select! {
                order = queue.recv() => order,
                _ = machine.exited() => None,
                () = self.closing.cancelled() => None,
            };
            match order {
                Some((Contents::DiskOnly, reply)) => {
                    let _ =
                        reply.send(machine.capture(Contents::DiskOnly, Then::RunAndLaunch).await);
                }
                Some((contents, reply)) => {
                    let captured = async {
                        machine.warm(COMMON_PROGRAMS).await?;
                        machine.capture(contents, Then::End).await
                    };
                    break Some((reply, captured.await));
                }
                None => break None,
            }
        };
        agent.interrupt(Interruption::Lost);
        self.end(machine).await;
        if let Some((reply, captured)) = last {
            let _ = reply.send(captured);
        }
    }

    async fn launch_online(
        self: &Arc<Self>,
        checkpoint: &str,
        size: Size,
        network: Option<Network>,
    ) -> Result<RealMachine> {
        let launch =
            Launch { checkpoint, contents: Contents::DiskOnly, size, role: Role::Template };
        let mut machine = launch::launch(self, launch).await?;
        if let Some(network) = network
            && let Err(error) = machine.go_online(&network).await
        {
            self.end(machine).await;
            return Err(error);
        }
        Ok(machine)
    }

    /// Makes a checkpoint of a sparse disk image that the host wrote.
    pub async fn import_disk(&self, image: std::fs::File) -> Result<Captured> {
        let (store, id) = (self.store.clone(), warren_model::IdKind::Checkpoint.generate());
        blocking(move || capture::import(&store, &id, image)).await
    }

    /// A new checkpoint with the same contents.
    pub async fn duplicate(
        self: &Arc<Self>,
        checkpoint: &str,
        contents: Contents,
    ) -> Result<Captured> {
        self.copy(checkpoint, contents).await
    }

    /// Keeps a checkpoint from the collector. It is described as adding no bytes.
    pub async fn hold(&self, checkpoint: &str) -> Result<Captured> {
        let held = self.store.hold(checkpoint).explain()?;
        blocking(move || {
            let (manifest, _) = held.read().explain()?;
            let (size, has_memory) = (manifest.size, manifest.machine.is_some());
            Ok(Captured {
                id: held.id().into(),
                size,
                has_memory,
                stored_bytes: 0,
                _hold: Some(held),
            })
        })
        .await
    }
}
