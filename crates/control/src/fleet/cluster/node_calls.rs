//! Handles the calls that nodes make to control.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;
use warren_cluster::{Channel, ControlCall, Credentials, Envelope, Unreplicated};
use warren_model::{Actor, Code, Error, EventType, Result, random_bytes};
use warren_node_api::{RecordStore, Report, Unsettled};

use super::Cluster;
use crate::db::{Connection, Lock, Sql};
use crate::fleet::records::{NodeIdentity, NodeRecords, member};
use crate::tables::approvals::{self, Abandoned};
use crate::tables::nodes::{self, NodeRow};
use crate::tables::{replication, sandboxes};

const NAME_BYTES: usize = 253;
const DIAL_TIME: Duration = Duration::from_secs(5);
const UNREPLICATED_LISTED: i64 = 1000;

impl Cluster {
    pub(crate) async fn answer(
        self: Arc<Self>,
        ask: Envelope<ControlCall>,
        channel: Channel,
    ) -> io::Result<()> {
        let span = ask.span("control call");
        span.enter(self.dispatch(ask, channel)).await
    }

    async fn dispatch(
        self: Arc<Self>,
        ask: Envelope<ControlCall>,
        channel: Channel,
    ) -> io::Result<()> {
        let Envelope { credentials: from, message, .. } = ask;
        let records =
            NodeRecords { db: self.db.clone(), identity: NodeIdentity::Member(from.clone()) };
        match message {
            ControlCall::Settings => channel.reply(Ok(&self.settings)),
            ControlCall::Addresses => channel.reply(Ok(self.addresses())),
            ControlCall::Join { address, lease, report } => {
                channel.reply(self.join(&from, &address, lease, &report).await)
            }
            ControlCall::Beat { report, leaving } => {
                channel.reply(self.beat(&from, &report, leaving).await)
            }

            ControlCall::Read { sandbox } => channel.reply(records.read(&sandbox).await),
            ControlCall::Write(entry) => channel.reply(records.write(entry).await),
            ControlCall::WriteAll(all) => channel.reply(records.write_all(all).await),
            ControlCall::Remove { sandbox, purge, completes, actor } => {
                channel.reply(records.remove(&sandbox, purge, completes.as_ref(), &actor).await)
            }
            ControlCall::AdmitCheckpoint { sandbox } => {
                channel.reply(records.admit_checkpoint(&sandbox).await)
            }
            ControlCall::ReportDisk { sandbox, vm, used } => {
                channel.reply(records.report_disk(&sandbox, &vm, used).await)
            }
            ControlCall::AddUsage { sandbox, used } => {
                channel.reply(records.add_usage(&sandbox, used).await)
            }
            ControlCall::RecentSteps { sandbox } => {
                channel.reply(records.recent_steps(&sandbox).await)
            }
            ControlCall::SaveSteps { sandbox, steps } => {
                channel.reply(records.save_steps(&sandbox, steps).await)
            }
            ControlCall::Names { sandbox } => channel.reply(records.names(&sandbox).await),
            ControlCall::SaveNames { sandbox, names } => {
                channel.reply(records.save_names(&sandbox, names).await)
            }
            ControlCall::SaveDecisions { sandbox, dropped, decisions } => {
                channel.reply(records.save_decisions(&sandbox, dropped, decisions).await)
            }
            ControlCall::OpenApproval { sandbox, approval } => {
                channel.reply(records.open_approval(&sandbox, approval).await)
            }
            ControlCall::CloseApproval { sandbox, id } => {
                channel.reply(records.close_approval(&sandbox, &id).await)
            }
            ControlCall::Secret { owner, name } => {
                channel.reply(records.secret(&owner, &name).await)
            }

            ControlCall::Unreplicated => channel.reply(self.unreplicated(&from).await),
            ControlCall::PlanUpload { parts } => {
                channel.reply(self.plan_upload(&from, parts).await)
            }
            ControlCall::FinishUpload { checkpoint, objects } => {
                channel.reply(self.finish_upload(&from, &checkpoint, &objects).await)
            }
            ControlCall::Locate { checkpoint } => {
                channel.reply(self.locate(&from, &checkpoint).await)
            }
            ControlCall::ReplicationStatuses { checkpoints } => {
                let replication_statuses = async {
                    let mut db = self.db.read().await?;
                    require_member(&mut db, &from).await?;
                    replication::replication_statuses(&mut db, &checkpoints).await
                };
                channel.reply(replication_statuses.await)
            }
        }
    }

    async fn join(
        &self,
        from: &Credentials,
        address: &str,
        lease: Duration,
        report: &Report,
    ) -> Result<Unsettled> {
        let name = &from.node;
        let is_letter = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..=NAME_BYTES).contains(&name.len()) || !name.chars().all(is_letter) {
            return Err(Code::InvalidRequest.because(format!(
                "a node's name is 1 to {NAME_BYTES} letters, digits, `-`, `_` and `.`"
            )));
        }
        let dialled = timeout(DIAL_TIME, TcpStream::connect(address)).await;
        if let Err(error) = dialled.map_err(io::Error::from).flatten() {
            return Err(Code::NodeUnavailable.because(format!(
                "control cannot reach this node at {address} ({error}); open that port, or give --advertise"
            )));
        }
        self.join_attempted.store(true, Relaxed);
        // Locked, so that no sandbox moves off the node while its list of sandboxes is read.
        let mut tx = self.db.write_with(&[Lock::MembershipExclusive(name)]).await?;
        match nodes::get(&mut tx, name)
            .await?
            .filter(|known| !known.credentials.has_pass(&from.pass))
        {
            // A different pass means a different disk, with none of the old node's VMs or
            // checkpoints.
            Some(known) if known.is_lost() => {
                nodes::rename(
                    &mut tx,
                    name,
                    &format!("{name}.lost-{}", hex::encode(random_bytes::<3>())),
                )
                .await?;
            }
            Some(_) => {
                return Err(Code::NodeUnavailable.because(format!(
                    "another node is called {name}; wait for its lease to end, or give --node-name"
                )));
            }
            None => {}
        }
        nodes::join(&mut tx, from, address, lease, report).await?;
        nodes::event(EventType::NodeJoined, name).record(&mut tx, &Actor::default()).await?;
        approvals::close(&mut tx, Abandoned::OnNode(name)).await?;
        let unsettled = sandboxes::unsettled(&mut tx, name).await?;
        tx.commit().await.sql()?;
        tracing::info!(node = name, address, "a node joined");
        Ok(unsettled)
    }

    async fn beat(&self, from: &Credentials, report: &Report, leaving: bool) -> Result<bool> {
        let mut db = self.db.autocommit().await?;
        require_member(&mut db, from).await?;
        if !nodes::beat(&mut db, &from.node, report, leaving).await? {
            return Err(no_lease());
        }
        Ok(!replication::held_by(&mut db, &from.node, 1).await?.is_empty())
    }

    async fn unreplicated(&self, from: &Credentials) -> Result<Vec<Unreplicated>> {
        let mut db = self.db.read().await?;
        require_member(&mut db, from).await?;
        replication::held_by(&mut db, &from.node, UNREPLICATED_LISTED).await
    }
}

pub(super) async fn require_member(db: &mut Connection, from: &Credentials) -> Result<NodeRow> {
    member(db, from).await?.ok_or_else(no_lease)
}

fn no_lease() -> Error {
    Code::Forbidden.because("the node's lease has ended; it must join again")
}
