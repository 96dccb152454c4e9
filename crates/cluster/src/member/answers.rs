//! A node's end of the link: each of control's calls, passed to the node in this process.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::future::select_all;
use futures_util::{FutureExt, StreamExt, stream};
use serde::Serialize;
use tokio::io::{AsyncWriteExt, BufReader, copy_buf, sink};
use tokio::sync::mpsc;
use warren_model::{Code, Result, random_bytes};
use warren_node_api::{ConnectionPurpose, Guest, NewStep, NodeApi, Stream};

use super::Member;
use super::handles::{Held, released};
use crate::messages::OpenedGuests;
use crate::{Channel, Envelope, NodeCall};

const RELAY_BYTES: usize = 64 << 10;

type Answered = io::Result<()>;

impl Member {
    pub(super) async fn answer(
        self: Arc<Self>,
        call: Envelope<NodeCall>,
        channel: Channel,
    ) -> Answered {
        let span = call.span("node call");
        span.enter(self.dispatch(call, channel)).await
    }

    async fn dispatch(self: Arc<Self>, call: Envelope<NodeCall>, mut channel: Channel) -> Answered {
        if let Err(refusal) = self.admit(&call) {
            return channel.reply::<()>(Err(refusal));
        }
        let local = &self.local;
        match call.message {
            NodeCall::Submit { sandbox, submission } => {
                let pending = local.node.submit(&sandbox, submission);
                channel.send(&Result::<()>::Ok(()))?;
                channel.reply(pending.await)
            }
            NodeCall::SettleSteps { sandbox, wait } => {
                channel.reply(local.settle_steps(&sandbox, wait).await)
            }
            NodeCall::BeginStep { handle, step } => self.record(&handle, step, channel).await,
            NodeCall::SettleLog { sandbox, after, wait } => tokio::select! {
                settled = local.settle_log(&sandbox, after, wait) => channel.reply(settled),
                () = channel.closed() => Ok(()),
            },
            NodeCall::DecideApproval { approval, is_approved } => {
                channel.reply(local.decide_approval(&approval, is_approved).await)
            }
            NodeCall::Guest { sandbox, waking, key_id } => {
                let guest = local.guest(&sandbox, waking, key_id.as_deref()).await;
                self.hold_guests(guest.map(|guest| Held::new(vec![guest])), channel).await
            }
            NodeCall::Inspect { project, checkpoints, defaults } => {
                self.hold_guests(
                    local.inspect(&project, &checkpoints, &defaults).await.map(Held::new),
                    channel,
                )
                .await
            }
            NodeCall::CreateVolume(id) => channel.reply(local.create_volume(&id).await),
            NodeCall::RemoveVolume(id) => channel.reply(local.remove_volume(&id).await),
            NodeCall::OpenVolume(project, volume) => {
                let guest = local.open_volume(&project, &volume).await;
                self.hold_guests(guest.map(|guest| Held::new(vec![guest])), channel).await
            }
            NodeCall::BuildVm { tenant, disk, size, build_network } => {
                let booted = tokio::select! {
                    booted = local.build_vm(tenant, &disk, size, build_network) => booted,
                    () = channel.closed() => return Ok(()),
                };
                let held = booted.map(|build_vm| {
                    let guests = vec![build_vm.guest().clone()];
                    Held { build_vm: Some(build_vm), ..Held::new(guests) }
                });
                self.hold_guests(held, channel).await
            }
            NodeCall::Connect { handle, guest, purpose } => {
                self.connect(&handle, guest, purpose, channel).await
            }
            NodeCall::Refusals { handle } => {
                channel.reply(async { self.held(&handle)?.build_vm()?.refusals().await }.await)
            }
            NodeCall::Capture { handle, contents } => {
                let captured = async { self.held(&handle)?.build_vm()?.capture(contents).await };
                self.hold(captured.await, channel).await
            }
            NodeCall::Checkpoint(wanted) => {
                self.hold(local.obtain_checkpoint(wanted, None).await, channel).await
            }
            NodeCall::Export { project, checkpoint, contents, details } => {
                match local.export(&project, &checkpoint, contents, details).await {
                    Ok(file) => {
                        channel.send(&Result::<()>::Ok(()))?;
                        channel.send_pieces(file).await?;
                        // Dropping the channel would reset it, with pieces still on their way.
                        channel.closed().await;
                        Ok(())
                    }
                    Err(error) => channel.reply::<()>(Err(error)),
                }
            }
            NodeCall::Import { tenant, contents } => {
                let (sender, mut pieces) = mpsc::channel(1);
                let file = stream::poll_fn(move |context| pieces.poll_recv(context)).boxed();
                let receiving = pass_on(&mut channel, sender);
                match tokio::join!(receiving, local.import(tenant, contents, file)).1 {
                    Err(error) => channel.reply::<()>(Err(error)),
                    imported => self.hold(imported, channel).await,
                }
            }
        }
    }

    fn admit(&self, Envelope { credentials, message, .. }: &Envelope<NodeCall>) -> Result<()> {
        let own = &self.control.credentials;
        let why_not = if !own.has_pass(&credentials.pass) {
            "has been replaced by another at its address"
        } else if !self.has_lease() {
            "has no lease at present"
        } else if self.leaving.load(Relaxed)
            && !matches!(message, NodeCall::Connect { .. } | NodeCall::BeginStep { .. })
        {
            "is being drained"
        } else {
            return Ok(());
        };
        Err(Code::NodeUnavailable
            .because(format!("node {} {why_not}; try again", credentials.node)))
    }

    fn held(&self, handle: &str) -> Result<Arc<Held>> {
        self.handles.lock().get(handle).and_then(Weak::upgrade).ok_or_else(released)
    }

    async fn hold_guests(&self, held: Result<Held>, mut channel: Channel) -> Answered {
        let (id, held) = match held {
            Ok(held) => (hex::encode(random_bytes::<16>()), Arc::new(held)),
            Err(error) => return channel.reply::<()>(Err(error)),
        };
        self.handles.lock().insert(id.clone(), Arc::downgrade(&held));
        let holding = async {
            let guests = held.guests.iter().map(Guest::info).collect();
            channel.send(&Result::<OpenedGuests>::Ok(OpenedGuests { id: id.clone(), guests }))?;
            let interruptions = held.guests.iter().map(|guest| guest.interruption().boxed());
            tokio::select! {
                (reason, ..) = select_all(interruptions) => channel.send(&reason)?,
                () = channel.closed() => return Ok(()),
            }
            // Keep the guests' streams open until control has read why they end.
            channel.closed().await;
            Ok(())
        };
        let ended = holding.await;
        self.handles.lock().remove(&id);
        held.released.cancel();
        ended
    }

    async fn connect(
        &self,
        handle: &str,
        guest: usize,
        purpose: ConnectionPurpose,
        mut channel: Channel,
    ) -> Answered {
        let opening = async {
            let held = self.held(handle)?;
            let opened = held.guests.get(guest).ok_or_else(released)?.open(purpose).await?;
            Ok((opened, held.released.clone()))
        };
        let ((agent, _permit), released) = match opening.await {
            Ok(opened) => opened,
            Err(error) => return channel.reply::<()>(Err(error)),
        };
        channel.send(&Result::<()>::Ok(()))?;
        released.run_until_cancelled(relay(channel, agent)).await;
        Ok(())
    }

    async fn record(&self, handle: &str, step: NewStep, mut channel: Channel) -> Answered {
        let beginning = async {
            let guest = self.held(handle)?.guests.first().cloned().ok_or_else(released)?;
            guest.begin_step(step).await
        };
        let step = match beginning.await {
            Ok(Some(step)) => step,
            unrecorded => return channel.reply(unrecorded.map(|_| None::<u64>)),
        };
        channel.send(&Result::<_>::Ok(Some(step.n())))?;
        step.end(channel.receive().await?).await;
        channel.reply(Ok(()))
    }

    async fn hold(&self, captured: Result<impl Serialize>, mut channel: Channel) -> Answered {
        channel.send(&captured)?;
        channel.closed().await;
        self.control.new_checkpoints.notify_one();
        Ok(())
    }
}

/// Passes on the pieces that control sends, until they end or nobody wants them.
async fn pass_on(channel: &mut Channel, to: mpsc::Sender<Result<Bytes>>) {
    let broke_off =
        |error| Err(Code::Interrupted.because(format!("the upload broke off: {error}")));
    loop {
        let piece = tokio::select! {
            piece = channel.receive_piece() => piece.unwrap_or_else(broke_off).transpose(),
            () = to.closed() => None,
        };
        let is_last = !matches!(piece, Some(Ok(_)));
        if let Some(piece) = piece {
            let _ = to.send(piece).await;
        }
        if is_last {
            return;
        }
    }
}

/// Relays bytes both ways. An agent's failure reaches control as EOF, after any data that it sent.
async fn relay(control: Channel, agent: Box<dyn Stream>) -> io::Result<()> {
    let (from_control, mut to_control) = tokio::io::split(control);
    let (from_agent, mut to_agent) = tokio::io::split(agent);
    let inward = async {
        let mut from_control = BufReader::with_capacity(RELAY_BYTES, from_control);
        if copy_buf(&mut from_control, &mut to_agent).await.is_err() {
            // Discard the rest. This fails too if the error was on control's side.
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
