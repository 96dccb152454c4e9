//! This side's ends of a command's streams: our own standard streams, or an SSH session's.

use anyhow::Result;
use tokio::sync::{mpsc, watch};
use warren_model::Pty;

/// Closes at the end of the input.
pub(crate) type Input = mpsc::Receiver<std::io::Result<Vec<u8>>>;

/// The size of the terminal on this side, as it changes.
pub(crate) type Sizes = watch::Receiver<Pty>;

#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

pub(crate) trait Sink {
    async fn write(&self, stream: Stream, bytes: Vec<u8>) -> Result<()>;
}
