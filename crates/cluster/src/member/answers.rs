//! A node's end of the link: each of control's calls, passed to the node in this process.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use futures_util::future::select_all;
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader, copy_buf, sink};
use tokio_util::sync::CancellationToken;
use warren_model::{Code, Error, Result, random_bytes};
use warren_node::{Captured, Errand, Guest, Runner, Stream, Workshop};

use super::Member;
use crate::messages::Loan;
use crate::{Call, Channel, Envelope};

const RELAY_BYTES: usize = 64 << 10;

type Answered = io::Result<Option<Channel>>;

/// By id. Each is owned by the connection that asked for it.
pub(super) type Loans = Mutex<HashMap<String, Weak<Lent>>>;

pub(super) struct Lent {
    guests: Vec<Guest>,
    workshop: Option<Box<dyn Workshop>>,
    returned: CancellationToken,
}

impl Lent {
    fn new(guests: Vec<Guest>) -> Self {
        Self { guests, workshop: None, returned: CancellationToken::new() }
    }

    fn workshop(&self) -> Result<&dyn Workshop> {
        self.workshop.as_deref().ok_or_else(returned)
    }
}

fn returned() -> Error {
    Code::Interrupted.because("the sandbox's VM was lost during the request")
}

impl Member {
    pub(super) async fn answer(
        self: Arc<Self>,
        call: Envelope<Call>,
        mut channel: Channel,
    ) -> Answered {
        if let Err(refusal) = self.admit(&call) {
            return channel.reply::<()>(Err(refusal)).await;
        }
        let local = &self.local;
        match call.message {
            Call::Submit { sandbox, order } => {
                let pending = local.node.submit(&sandbox, order);
                channel.send(&Result::<()>::Ok(())).await?;
                channel.reply(pending.await).await
            }
            Call::NetworkLog { sandbox, after, limit, wait } => tokio::select! {
                log = local.network_log(&sandbox, after, limit, wait) => channel.reply(log).await,
                () = channel.closed() => Ok(None),
            },
            Call::Guest { sandbox, waking } => {
                let guest = local.guest(&sandbox, waking).await;
                self.lend(guest.map(|guest| Lent::new(vec![guest])), channel).await
            }
            Call::Inspect { project, checkpoints, defaults } => {
                self.lend(
                    local.inspect(&project, &checkpoints, &defaults).await.map(Lent::new),
                    channel,
                )
                .await
            }
            Call::Workshop { tenant, disk, size, allowance } => {
                let booted = tokio::select! {
                    booted = local.workshop(tenant, &disk, size, allowance) => booted,
                    () = channel.closed() => return Ok(None),
                };
                let lent = booted.map(|workshop| {
                    let guests = vec![workshop.guest().clone()];
                    Lent { workshop: Some(workshop), ..Lent::new(guests) }
                });
                self.lend(lent, channel).await
            }
            Call::Wire { loan, guest, errand } => self.wire(&loan, guest, errand, channel).await,
            Call::Refusals { loan } => {
                channel.reply(async { self.lent(&loan)?.workshop()?.refusals().await }.await).await
            }
            Call::Capture { loan, contents } => {
                let captured = async { self.lent(&loan)?.workshop()?.capture(contents).await };
                self.hold(captured.await, channel).await
            }
            Call::Checkpoint(wanted) => {
                self.hold(local.checkpoint(wanted, None).await, channel).await
            }
        }
    }

    fn admit(&self, Envelope { credentials, message }: &Envelope<Call>) -> Result<()> {
        let own = &self.control.credentials;
        let why_not = if !own.has_pass(&credentials.pass) {
            "has been replaced by another at its address"
        } else if !self.has_lease() {
            "has no lease at present"
        } else if self.leaving.load(Relaxed) && !matches!(message, Call::Wire { .. }) {
            "is being drained"
        } else {
            return Ok(());
        };
        Err(Code::NodeUnavailable
            .because(format!("node {} {why_not}; try again", credentials.node)))
    }

    fn lent(&self, loan: &str) -> Result<Arc<Lent>> {
        self.loans.lock().get(loan).and_then(Weak::upgrade).ok_or_else(returned)
    }

    async fn lend(&self, lent: Result<Lent>, mut channel: Channel) -> Answered {
        let (id, lent) = match lent {
            Ok(lent) => (hex::encode(random_bytes::<16>()), Arc::new(lent)),
            Err(error) => return channel.reply::<()>(Err(error)).await,
        };
        self.loans.lock().insert(id.clone(), Arc::downgrade(&lent));
        let lending = async {
            let guests = lent.guests.iter().map(Guest::terms).collect();
            channel.send(&Result::<Loan>::Ok(Loan { id: id.clone(), guests })).await?;
            let interruptions = lent.guests.iter().map(|guest| guest.interruption().boxed());
            tokio::select! {
                (reason, ..) = select_all(interruptions) => channel.send(&reason).await?,
                () = channel.closed() => return Ok(None),
            }
            // Its streams stay open until control has heard why they end.
            channel.closed().await;
            Ok(None)
        };
        let ended = lending.await;
        self.loans.lock().remove(&id);
        lent.returned.cancel();
        ended
    }

    async fn wire(
        &self,
        loan: &str,
        guest: usize,
        errand: Errand,
        mut channel: Channel,
    ) -> Answered {
        let opening = async {
            let lent = self.lent(loan)?;
            let opened = lent.guests.get(guest).ok_or_else(returned)?.open(errand).await?;
            Ok((opened, lent.returned.clone()))
        };
        let ((agent, _seat), returned) = match opening.await {
            Ok(opened) => opened,
            Err(error) => return channel.reply::<()>(Err(error)).await,
        };
        channel.send(&Result::<()>::Ok(())).await?;
        returned.run_until_cancelled(relay(channel, agent)).await;
        Ok(None)
    }

    async fn hold(&self, captured: Result<Captured>, mut channel: Channel) -> Answered {
        channel.send(&captured).await?;
        channel.closed().await;
        self.control.new_checkpoints.notify_one();
        Ok(None)
    }
}

/// An agent that fails is passed on as one that has ended, after whatever it said first.
async fn relay(mut control: Channel, agent: Box<dyn Stream>) -> io::Result<()> {
    let (from_control, mut to_control) = tokio::io::split(control.stream());
    let (from_agent, mut to_agent) = tokio::io::split(agent);
    let inward = async {
        let mut from_control = BufReader::with_capacity(RELAY_BYTES, from_control);
        if copy_buf(&mut from_control, &mut to_agent).await.is_err() {
            // This fails as well if it was control that went.
            copy_buf(&mut from_control, &mut sink()).await?;
        }
        let _ = to_agent.shutdown().await;
        io::Result::Ok(())
    };
    let outward = async {
        let _ =
            copy_buf(&mut BufReader::with_capacity(RELAY_BYTES, from_agent), &mut to_control).await;
        to_control.shutdown().await
    };
    tokio::try_join!(inward, outward).map(drop)
}
