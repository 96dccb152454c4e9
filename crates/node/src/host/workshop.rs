//! The VMs in which templates are built and booted. They belong to no sandbox.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};
use warren_gateway::Network;
use warren_model::{Code, Decision, Error, Interruption, Result, Size};

use super::machine::{COMMON_PROGRAMS, RealMachine};
use super::{Host, launch};
use crate::guest::Line;
use crate::machines::{Launch, Machine, Role, Then};
use crate::{Captured, Contents, Defaults, Guest, Workshop};

type Order = (Contents, oneshot::Sender<Result<Captured>>);

pub(crate) struct RealWorkshop {
    guest: Guest,
    network: Option<Network>,
    orders: mpsc::Sender<Order>,
}

#[async_trait]
impl Workshop for RealWorkshop {
    fn guest(&self) -> &Guest {
        &self.guest
    }

    async fn capture(&self, contents: Contents) -> Result<Captured> {
        let (reply, captured) = oneshot::channel();
        self.orders.send((contents, reply)).await.map_err(lost)?;
        captured.await.map_err(lost)?
    }

    async fn refusals(&self) -> Result<Vec<Decision>> {
        let logs = self.network.iter().map(|network| network.log().page(0, usize::MAX));
        Ok(logs.flat_map(|log| log.decisions).filter(|decision| !decision.allowed).collect())
    }
}

fn lost<Cause>(_: Cause) -> Error {
    Code::VmFailed.because("the template's VM was lost")
}

impl Host {
    /// Boots a checkpoint's disk.
    pub(crate) async fn workshop(
        self: &Arc<Self>,
        disk: &str,
        size: Size,
        network: Option<Network>,
    ) -> Result<RealWorkshop> {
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
        mut reply: oneshot::Sender<Result<RealWorkshop>>,
    ) {
        let launching = self.launch_online(&disk, size, network.as_ref(), reply.closed());
        let mut machine = match launching.await {
            Ok(machine) => machine,
            Err(error) => return drop(reply.send(Err(error))),
        };
        let (agent, defaults) = (machine.agent().fresh(), Defaults::default());
        let line = Line::new(agent.clone(), 0, machine.size(), defaults);
        let (orders, mut queue) = mpsc::channel(1);
        let _ = reply.send(Ok(RealWorkshop { guest: Guest::throwaway(line, ()), network, orders }));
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
        network: Option<&Network>,
        unwanted: impl Future<Output = ()>,
    ) -> Result<RealMachine> {
        let launch =
            Launch { checkpoint, contents: Contents::DiskOnly, size, role: Role::Template };
        let mut machine = launch::launch_unless(self, launch, unwanted).await?;
        if let Some(network) = network
            && let Err(error) = machine.go_online(network).await
        {
            self.end(machine).await;
            return Err(error);
        }
        Ok(machine)
    }
}
