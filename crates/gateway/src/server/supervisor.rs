//! Keeps a worker running. A worker has no state that matters, so a new one is told of every
//! network and VM, and goes on where the last one stopped. Only open connections are lost.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use warren_privsep::{Call, Link, Responder, Worker};

use super::config::Config;
use super::namespace::Listeners;
use crate::messages::{NetworkId, ToServer, ToWorker};

const RESTART_DELAY: Duration = Duration::from_millis(500);
/// A worker that takes longer to answer is replaced, since it may be enforcing an old policy.
const ANSWER_TIME: Duration = Duration::from_secs(20);

/// The network that a worker's call is for.
pub(super) trait Callee: Send + Sync {
    fn answer(self: Arc<Self>, call: ToServer, responder: Responder);
}

#[derive(Default)]
pub(super) struct Supervisor(Mutex<State>);

#[derive(Default)]
struct State {
    /// Messages are sent under the lock, so a new worker gets each change once.
    link: Option<Arc<Link>>,
    /// Each has its latest `Update`.
    networks: HashMap<NetworkId, (Weak<dyn Callee>, ToWorker)>,
    attachments: HashMap<u64, (NetworkId, Listeners)>,
    last_id: u64,
    task: Option<AbortOnDropHandle<()>>,
}

impl State {
    fn tell(&self, message: &ToWorker, files: Vec<OwnedFd>) {
        self.link.as_ref().inspect(|link| link.tell(message, files));
    }

    fn tell_of_attachment(&self, attachment: u64) -> io::Result<()> {
        let (network, Listeners { tcp, dns }) = &self.attachments[&attachment];
        let files = vec![tcp.try_clone()?, dns.try_clone()?];
        self.tell(&ToWorker::Attach { network: *network, attachment }, files);
        Ok(())
    }
}

impl Supervisor {
    pub(super) async fn start(
        self: &Arc<Self>,
        arguments: &'static [&'static str],
        config: &Config,
    ) -> io::Result<()> {
        let roots = config.roots.iter().map(hex::encode).collect();
        let configure = ToWorker::Configure { authority: config.authority.to_pem(), roots };
        let (mut next, this) = (Ok(launch(arguments, &configure).await?), Arc::downgrade(self));
        next = next.and_then(|worker| self.adopt(worker));
        let supervise = async move {
            loop {
                let error = match next {
                    Ok(worker) => serve(&this, worker).await,
                    Err(error) => error,
                };
                tracing::error!(%error, "the gateway has died; guests are offline until it is back");
                this.upgrade().inspect(|this| this.0.lock().link = None);
                sleep(RESTART_DELAY).await;
                let launched = launch(arguments, &configure).await;
                let Some(this) = this.upgrade() else { return };
                next = launched.and_then(|worker| this.adopt(worker));
            }
        };
        self.0.lock().task = Some(AbortOnDropHandle::new(tokio::spawn(supervise)));
        Ok(())
    }

    fn adopt(&self, worker: Worker) -> io::Result<Worker> {
        let mut state = self.0.lock();
        state.link = Some(worker.link.clone());
        state.networks.values().for_each(|(_, update)| state.tell(update, Vec::new()));
        state
            .attachments
            .keys()
            .try_for_each(|&attachment| state.tell_of_attachment(attachment))?;
        Ok(worker)
    }

    pub(super) fn new_id(&self) -> u64 {
        let mut state = self.0.lock();
        state.last_id += 1;
        state.last_id
    }

    pub(super) fn update(&self, network: NetworkId, callee: Weak<dyn Callee>, update: ToWorker) {
        let mut state = self.0.lock();
        state.tell(&update, Vec::new());
        state.networks.insert(network, (callee, update));
    }

    pub(super) fn close(&self, network: NetworkId) {
        let mut state = self.0.lock();
        state.networks.remove(&network);
        state.tell(&ToWorker::Close(network), Vec::new());
    }

    pub(super) fn attach(
        self: &Arc<Self>,
        network: NetworkId,
        callee: Arc<dyn Callee>,
        listeners: Listeners,
    ) -> io::Result<Attachment> {
        let attachment =
            Attachment { supervisor: self.clone(), id: self.new_id(), _callee: callee };
        let told = {
            let mut state = self.0.lock();
            state.attachments.insert(attachment.id, (network, listeners));
            state.tell_of_attachment(attachment.id)
        };
        told.map(|()| attachment)
    }

    pub(super) async fn flush(&self, network: NetworkId) {
        let Some(link) = self.0.lock().link.clone() else { return };
        if timeout(ANSWER_TIME, link.call::<()>(&ToWorker::Flush(network))).await.is_err() {
            link.close();
        }
    }
}

async fn launch(arguments: &[&str], configure: &ToWorker) -> io::Result<Worker> {
    let mut worker = Worker::start(arguments)?;
    let link = worker.link.clone();
    link.tell(configure, Vec::new());
    let ready = timeout(ANSWER_TIME, worker.calls.next::<()>()).await?;
    ready.map_err(|_| io::Error::other("its process exited; the log says why"))?;
    Ok(worker)
}

/// Answers the worker's calls until it fails, and then kills it.
async fn serve(supervisor: &Weak<Supervisor>, mut worker: Worker) -> io::Error {
    loop {
        let Call { message: (network, call), responder, .. } = match worker.calls.next().await {
            Ok(call) => call,
            Err(error) => return error,
        };
        let find = |it: Arc<Supervisor>| Some(it.0.lock().networks.get(&network)?.0.clone());
        match supervisor.upgrade().and_then(find).and_then(|callee| callee.upgrade()) {
            Some(callee) => callee.answer(call, responder),
            // The network has just been closed. This reply fails any call.
            None => responder.reply(&(), Vec::new()),
        }
    }
}

/// Dropping this takes the VM offline, and resets all its connections.
#[must_use = "the VM is offline once this is dropped"]
pub struct Attachment {
    supervisor: Arc<Supervisor>,
    id: u64,
    _callee: Arc<dyn Callee>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut state = self.supervisor.0.lock();
        state.attachments.remove(&self.id);
        state.tell(&ToWorker::Detach(self.id), Vec::new());
    }
}
