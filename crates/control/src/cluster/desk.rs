//! Control's end of the link: what nodes ask.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;
use warren_cluster::{Ask, Channel, Credentials, Envelope, Unreplicated, Unsettled};
use warren_model::{Code, Error, Result, random_bytes};
use warren_node::{Ledger, Report};

use super::Cluster;
use crate::db::{Connection, Sql};
use crate::ledger::{Keeper, NodeLedger, member};
use crate::tables::nodes::{self, NodeRow};
use crate::tables::{replication, sandboxes};

const NAME_BYTES: usize = 253;
const DIAL_TIME: Duration = Duration::from_secs(5);
const UNREPLICATED_LISTED: i64 = 1000;

impl Cluster {
    pub(super) async fn answer(
        self: Arc<Self>,
        ask: Envelope<Ask>,
        channel: Channel,
    ) -> io::Result<Option<Channel>> {
        let Envelope { credentials: from, message } = ask;
        let ledger = NodeLedger { books: self.books.clone(), keeper: Keeper::Member(from.clone()) };
        match message {
            Ask::Settings => channel.reply(Ok(&self.settings)).await,
            Ask::Addresses => channel.reply(Ok(self.addresses())).await,
            Ask::Join { address, lease, report } => {
                channel.reply(self.join(&from, &address, lease, &report).await).await
            }
            Ask::Beat { report, leaving } => {
                channel.reply(self.beat(&from, &report, leaving).await).await
            }

            Ask::Read { sandbox } => channel.reply(ledger.read(&sandbox).await).await,
            Ask::Write(entry) => channel.reply(ledger.write(entry).await).await,
            Ask::Remove { sandbox, purge, completes } => {
                channel.reply(ledger.remove(&sandbox, purge, completes.as_deref()).await).await
            }
            Ask::AdmitCheckpoint { sandbox } => {
                channel.reply(ledger.admit_checkpoint(&sandbox).await).await
            }
            Ask::ReportDisk { sandbox, vm, used } => {
                channel.reply(ledger.report_disk(&sandbox, &vm, used).await).await
            }
            Ask::AddUsage { sandbox, used } => {
                channel.reply(ledger.add_usage(&sandbox, used).await).await
            }
            Ask::Names { sandbox } => channel.reply(ledger.names(&sandbox).await).await,
            Ask::SaveNames { sandbox, names } => {
                channel.reply(ledger.save_names(&sandbox, names).await).await
            }
            Ask::Secret { owner, name } => channel.reply(ledger.secret(&owner, &name).await).await,

            Ask::Unreplicated => channel.reply(self.unreplicated(&from).await).await,
            Ask::PlanUpload { parts } => channel.reply(self.plan_upload(&from, parts).await).await,
            Ask::FinishUpload { checkpoint, objects } => {
                channel.reply(self.finish_upload(&from, &checkpoint, &objects).await).await
            }
            Ask::Locate { checkpoint } => {
                channel.reply(self.locate(&from, &checkpoint).await).await
            }
            Ask::Fates { checkpoints } => {
                let fates = async {
                    let mut db = self.books.db.read().await?;
                    require_member(&mut db, &from).await?;
                    replication::fates(&mut db, &checkpoints).await
                };
                channel.reply(fates.await).await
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
        self.knocked.store(true, Relaxed);
        // Alone, so that no sandbox is being taken from the node while it is told which it has.
        let mut tx = self.books.db.write().await?;
        match nodes::get(&mut tx, name)
            .await?
            .filter(|known| !known.credentials.has_pass(&from.pass))
        {
            // The newcomer has another disk, so it has none of the old one's VMs or checkpoints.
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
        let unsettled = sandboxes::unsettled(&mut tx, name).await?;
        tx.commit().await.sql()?;
        tracing::info!(node = name, address, "a node joined");
        Ok(unsettled)
    }

    async fn beat(&self, from: &Credentials, report: &Report, leaving: bool) -> Result<bool> {
        let mut db = self.books.db.write_at_once().await?;
        require_member(&mut db, from).await?;
        if !nodes::beat(&mut db, &from.node, report, leaving).await? {
            return Err(no_lease());
        }
        Ok(!replication::held_by(&mut db, &from.node, 1).await?.is_empty())
    }

    async fn unreplicated(&self, from: &Credentials) -> Result<Vec<Unreplicated>> {
        let mut db = self.books.db.read().await?;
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
