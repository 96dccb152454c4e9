//! Calls in both directions between the server and a worker, as JSON with descriptors.
//!
//! It is our own because no RPC library passes descriptors. Calls arrive in the order they were made.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::net::shutdown;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::frame::{Frame, Kind};

/// The id of a call that wants no reply.
const ONE_WAY: u64 = 0;

pub struct Link {
    socket: Arc<UnixStream>,
    outgoing: mpsc::UnboundedSender<Frame>,
    next_id: AtomicU64,
    /// Our calls that await a reply.
    made: Mutex<HashMap<u64, oneshot::Sender<Frame>>>,
    /// The peer's calls that we are answering.
    taken: Mutex<HashMap<u64, CancellationToken>>,
    closed: CancellationToken,
}

/// The receiving half. Replies arrive only while [`Calls::next`] is awaited, and dropping this
/// ends every call in both directions.
pub struct Calls(Arc<Link>);

pub struct Call<Message> {
    pub message: Message,
    pub files: Vec<OwnedFd>,
    pub responder: Responder,
}

impl Link {
    pub fn new(socket: std::os::unix::net::UnixStream) -> io::Result<(Arc<Self>, Calls)> {
        socket.set_nonblocking(true)?;
        let socket = Arc::new(UnixStream::from_std(socket)?);
        let (outgoing, mut queue) = mpsc::unbounded_channel::<Frame>();
        let writer = socket.clone();
        tokio::spawn(async move {
            while let Some(frame) = queue.recv().await
                && frame.write(&writer).await.is_ok()
            {}
            hang_up(&writer);
        });
        let (next_id, (made, taken, closed)) = (AtomicU64::new(ONE_WAY + 1), Default::default());
        let link = Arc::new(Self { socket, outgoing, next_id, made, taken, closed });
        Ok((link.clone(), Calls(link)))
    }

    pub fn tell(&self, message: &impl Serialize, files: Vec<OwnedFd>) {
        self.send(Kind::Call, ONE_WAY, message, files);
    }

    /// Dropping the future cancels the peer's work.
    pub async fn call<Reply: DeserializeOwned>(
        &self,
        message: &impl Serialize,
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let (id, (sender, reply)) =
            (self.next_id.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.made.lock().insert(id, sender);
        let _cancel = Outstanding { link: self, id };
        self.send(Kind::Call, id, message, Vec::new());
        let reply = self.closed.run_until_cancelled(reply).await.and_then(Result::ok);
        let Frame { body, files, .. } = reply.ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((serde_json::from_slice(&body)?, files))
    }

    /// Makes [`Calls::next`] fail, on both sides.
    pub fn close(&self) {
        hang_up(&self.socket);
    }

    fn send(&self, kind: Kind, id: u64, message: &impl Serialize, files: Vec<OwnedFd>) {
        match serde_json::to_vec(message) {
            // If the writer has gone, so has the peer, which the reader reports.
            Ok(body) => drop(self.outgoing.send(Frame { kind, id, body, files })),
            Err(_) => self.close(),
        }
    }
}

fn hang_up(socket: &UnixStream) {
    // Fails only if the peer has done the same.
    let _ = shutdown(socket, rustix::net::Shutdown::Both);
}

struct Outstanding<'a> {
    link: &'a Link,
    id: u64,
}

impl Drop for Outstanding<'_> {
    fn drop(&mut self) {
        if self.link.made.lock().remove(&self.id).is_some() {
            self.link.send(Kind::Cancel, self.id, &(), Vec::new());
        }
    }
}

impl Calls {
    /// Not safe to cancel.
    pub async fn next<Message: DeserializeOwned>(&mut self) -> io::Result<Call<Message>> {
        let link = &self.0;
        loop {
            let frame = Frame::read(&link.socket).await?;
            match frame.kind {
                Kind::Reply => drop(link.made.lock().remove(&frame.id).map(|it| it.send(frame))),
                Kind::Cancel => link.taken.lock().get(&frame.id).iter().for_each(|it| it.cancel()),
                Kind::Call => {
                    let message = serde_json::from_slice(&frame.body)?;
                    let responder = Responder { link: link.clone(), id: frame.id };
                    return Ok(Call { message, files: frame.files, responder });
                }
            }
        }
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        self.0.closed.cancel();
        self.0.close();
    }
}

pub struct Responder {
    link: Arc<Link>,
    id: u64,
}

impl Responder {
    pub fn reply(&self, reply: &impl Serialize, files: Vec<OwnedFd>) {
        if self.id != ONE_WAY {
            self.link.send(Kind::Reply, self.id, reply, files);
        }
    }

    /// Replies with the result of `work`, which runs in a task until the caller gives up.
    pub fn reply_later<Reply: Serialize + Send>(
        self,
        work: impl Future<Output = (Reply, Vec<OwnedFd>)> + Send + 'static,
    ) {
        let unwanted = self.link.closed.child_token();
        self.link.taken.lock().insert(self.id, unwanted.clone());
        tokio::spawn(async move {
            if let Some((reply, files)) = unwanted.run_until_cancelled(work).await {
                self.reply(&reply, files);
            }
            self.link.taken.lock().remove(&self.id);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    /// The near end's replies are read in the background.
    fn pair() -> (Arc<Link>, Calls) {
        let (near, far) = UnixStream::pair().unwrap();
        let (near, mut replies) = Link::new(near).unwrap();
        tokio::spawn(async move { replies.next::<()>().await.is_ok() });
        (near, Link::new(far).unwrap().1)
    }

    #[tokio::test]
    async fn a_descriptor_arrives_with_its_own_reply_however_large_that_is() {
        let (near, mut far) = pair();
        let answering = async {
            for _ in 0..2 {
                let call = far.next::<usize>().await.unwrap();
                let (reader, mut writer) = io::pipe().unwrap();
                write!(writer, "{}", call.message).unwrap();
                call.responder.reply(&"x".repeat(call.message), vec![reader.into()]);
            }
        };
        let ask = async |length: usize| {
            let (text, mut files) = near.call::<String>(&length).await.unwrap();
            let mut written = String::new();
            std::fs::File::from(files.remove(0)).read_to_string(&mut written).unwrap();
            assert_eq!((text.len(), written), (length, length.to_string()));
        };
        tokio::join!(answering, ask(1 << 20), ask(1));
    }

    #[tokio::test]
    async fn giving_up_ends_the_peers_work_and_its_death_fails_a_call() {
        let (near, mut far) = pair();
        let (working, ended) = oneshot::channel::<()>();
        tokio::select! {
            _ = near.call::<()>(&()) => unreachable!(),
            call = far.next::<()>() => call.unwrap().responder.reply_later(async move {
                let _working = working;
                std::future::pending::<((), _)>().await
            }),
        }
        let dying = async move {
            far.next::<()>().await.unwrap();
            assert!(ended.await.is_err());
        };
        assert!(tokio::join!(near.call::<()>(&()), dying).0.is_err());
    }
}
