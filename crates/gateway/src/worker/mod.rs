//! The half of the gateway that reads what guests send, in a process without privileges.
//!
//! To follow a connection, read `attachment`, `connection`, and then `web`, `ssh`, `postgres` or
//! `relay`.

mod admitted;
mod attachment;
mod connection;
pub(crate) mod dns;
mod guest_socket;
mod names;
pub(crate) mod opening;
pub(crate) mod postgres;
mod rate_limit;
mod relay;
mod reporter;
mod sandbox;
pub(crate) mod scrub;
mod slots;
mod ssh;
mod stream;
mod tasks;
mod tls;
pub(crate) mod web;

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use warren_privsep::{Call, Link};

use self::attachment::Attachment;
use self::sandbox::Sandbox;
use self::tls::Tls;
use crate::authority::Authority;
use crate::messages::ToWorker;
use crate::policy::Rules;

/// The whole life of a worker's process, which must have no other thread yet.
pub fn run_worker() -> io::Result<()> {
    rustix::thread::set_name(c"warren-gateway")?;
    // Before the confinement, which hides the cgroup's limit.
    let cores = std::thread::available_parallelism()?.get();
    let server = warren_privsep::confine()?;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(cores).enable_all().build()?;
    // In a task, so that a reply wakes its caller on the same thread.
    let outcome = runtime.block_on(runtime.spawn(serve(server)))?;
    runtime.shutdown_background();
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
        outcome => outcome,
    }
}

async fn serve(server: UnixStream) -> io::Result<()> {
    let (link, mut calls) = Link::new(server)?;
    let ToWorker::Configure { authority, roots } = calls.next().await?.message else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let authority = Authority::from_pem(&authority).map_err(io::Error::other)?;
    let roots = roots.iter().flat_map(hex::decode).map(Into::into).collect();
    let tls = Arc::new(Tls::new(authority, roots).map_err(io::Error::other)?);
    link.tell(&(), Vec::new());

    let (mut sandboxes, mut attachments) = (HashMap::new(), HashMap::new());
    loop {
        let Call { message, files, responder } = calls.next().await?;
        match message {
            ToWorker::Configure { .. } => return Err(io::ErrorKind::InvalidData.into()),
            ToWorker::Update { network, policy, bytes_per_s } => {
                let new = || Sandbox::new(network, link.clone(), tls.clone());
                let sandbox: &Arc<Sandbox> = sandboxes.entry(network).or_insert_with(new);
                sandbox.set_policy(Rules::new(policy).unwrap_or_default());
                sandbox.rate_limiter.set(bytes_per_s);
            }
            ToWorker::Attach { network, attachment } => {
                let sandbox = sandboxes.get(&network).ok_or(io::ErrorKind::NotFound)?;
                attachments.insert(attachment, Attachment::start(sandbox.clone(), files)?);
            }
            ToWorker::Detach(attachment) => drop(attachments.remove(&attachment)),
            ToWorker::Flush(network) => {
                sandboxes.get(&network).inspect(|sandbox| sandbox.reporter.flush());
                responder.reply(&(), Vec::new());
            }
            ToWorker::Close(network) => drop(sandboxes.remove(&network)),
        }
    }
}
