//! Copies bytes between a guest and its upstream, with half-closes and back-pressure.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes, split,
};

use crate::verdict::{Reason, Verdict};
use crate::worker::opening::{self, Opening, Tripwire};
use crate::worker::stream::Stream;

const BUFFER_BYTES: usize = 32 * 1024;

pub(crate) async fn plain(mut guest: Stream, mut upstream: Stream) {
    // On an error both are dropped, which resets the guest: it needs no other report.
    let _ =
        copy_bidirectional_with_sizes(&mut guest, &mut upstream, BUFFER_BYTES, BUFFER_BYTES).await;
}

/// Relays a protocol that appears to be neither TLS nor HTTP. Ends the connection if either side
/// turns out to speak one of them before both have sent data.
pub(crate) async fn unless_web(guest: Stream, upstream: Stream) -> Result<(), Verdict> {
    let has_answered = AtomicBool::new(false);
    let (mut wire, mut is_first) = (Tripwire::default(), true);
    let outward = |bytes: &mut Vec<u8>| {
        let is_first = std::mem::take(&mut is_first);
        let is_watched = is_first || !has_answered.load(Ordering::Relaxed);
        let is_tls = is_first && opening::of_client(bytes) == Some(Opening::Tls);
        refuse_if(is_tls || (is_watched && wire.trips(bytes)), "the guest")
    };
    let inward = |bytes: &mut Vec<u8>| {
        let is_first = !has_answered.load(Ordering::Relaxed);
        refuse_if(is_first && opening::is_web_server(bytes), "the server")?;
        has_answered.store(true, Ordering::Relaxed);
        Ok(())
    };
    filtered(guest, upstream, outward, inward).await
}

fn refuse_if(is_web: bool, who: &str) -> Result<(), Verdict> {
    if is_web {
        let detail = format!("{who} spoke TLS or HTTP on a connection that did not open as either");
        return Err(Verdict::new(Reason::UnsupportedProtocol, detail));
    }
    Ok(())
}

/// Relays through a filter for each direction, which may rewrite each chunk or end the connection.
pub(crate) async fn filtered(
    guest: Stream,
    upstream: Stream,
    outward: impl FnMut(&mut Vec<u8>) -> Result<(), Verdict>,
    inward: impl FnMut(&mut Vec<u8>) -> Result<(), Verdict>,
) -> Result<(), Verdict> {
    let ((from_guest, to_guest), (from_upstream, to_upstream)) = (split(guest), split(upstream));
    match tokio::try_join!(
        pump(from_guest, to_upstream, outward),
        pump(from_upstream, to_guest, inward)
    ) {
        Err(Stop::Refused(verdict)) => Err(verdict),
        Err(Stop::Broken) | Ok(_) => Ok(()),
    }
}

enum Stop {
    Refused(Verdict),
    Broken,
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut filter: impl FnMut(&mut Vec<u8>) -> Result<(), Verdict>,
) -> Result<(), Stop> {
    let mut bytes = Vec::new();
    loop {
        bytes.clear();
        bytes.reserve(BUFFER_BYTES);
        if from.read_buf(&mut bytes).await? == 0 {
            return Ok(to.shutdown().await?);
        }
        filter(&mut bytes).map_err(Stop::Refused)?;
        to.write_all(&bytes).await?;
        to.flush().await?;
    }
}
