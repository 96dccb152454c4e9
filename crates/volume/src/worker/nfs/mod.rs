//! An NFSv3 server (RFC 1813) for one guest, with the MOUNT protocol on the same port.
//!
//! It keeps no state that matters, so a new one can take over at any time. The libraries that go
//! beyond the wire types bind their own sockets, and void every handle when they restart.

mod export;
mod handle;
mod names;
mod reading;
mod rpc;
#[cfg(test)]
mod tests;
mod writing;

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

pub(super) use self::export::Export;
use self::export::Server;

/// A guest's kernel opens one for each volume, and one more while it mounts.
const CONNECTIONS: usize = 32;

/// Returns when the server that started us has gone.
pub(super) fn serve(exports: Vec<Export>) -> io::Result<()> {
    let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let parent = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let reports = Mutex::new(parent.try_clone()?);
    let server: &Server = Box::leak(Box::new(Server::new(exports, move |volume| {
        let (mut parent, mut is_sealed) = (reports.lock(), [0]);
        let asked = parent.write_all(&[volume as u8]);
        if asked.and_then(|()| parent.read_exact(&mut is_sealed)).is_err() {
            // The server has gone. With no reply the guest asks the next one; an error would
            // reach its program.
            std::process::exit(0);
        }
        if is_sealed == [0] { Ok(()) } else { Err(Errno::ROFS.into()) }
    })));
    static OPEN: AtomicUsize = AtomicUsize::new(0);
    loop {
        // With no events asked for, the second reports only a hang-up.
        let mut ready =
            [PollFd::new(&listener, PollFlags::IN), PollFd::new(&parent, PollFlags::empty())];
        rustix::io::retry_on_intr(|| poll(&mut ready, None))?;
        if !ready[1].revents().is_empty() {
            return Ok(());
        }
        if let Ok((guest, _)) = listener.accept()
            && OPEN.load(Relaxed) < CONNECTIONS
        {
            OPEN.fetch_add(1, Relaxed);
            thread::Builder::new().spawn(move || {
                // An error only means that the guest has gone, or does not speak RPC.
                let _ = rpc::serve(server, &guest);
                OPEN.fetch_sub(1, Relaxed);
            })?;
        }
    }
}
