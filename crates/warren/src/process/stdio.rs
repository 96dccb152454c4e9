//! Our own standard streams, unbuffered. They are shared with other processes, so they may be
//! non-blocking or not, and are used as they are, on threads that may block.

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use tokio::sync::mpsc;

use super::ends::{Input, Sink, Stream};
use crate::signals::Caught;

const READ_BYTES: usize = 64 << 10;
const READS_AHEAD: usize = 16;

/// Whether we are a background job on stdin's terminal, where a read would raise SIGTTIN.
pub(super) fn in_background() -> bool {
    rustix::termios::tcgetpgrp(stdin()).is_ok_and(|owner| owner != rustix::process::getpgrp())
}

/// Reads stdin on a thread. The channel closes at EOF.
pub(super) fn read_input() -> Input {
    let (sender, receiver) = mpsc::channel(READS_AHEAD);
    if in_background() {
        return receiver;
    }
    // Not `spawn_blocking`: the runtime would wait for the blocked read at exit.
    std::thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let read = match when_ready(stdin(), PollFlags::IN, || {
                rustix::io::read(stdin(), &mut buffer[..])
            }) {
                // nohup leaves an input that cannot be read.
                Ok(0) | Err(Errno::BADF) => return,
                read => read.map(|length| buffer[..length].to_vec()),
            };
            let failed = read.is_err();
            if sender.blocking_send(read.map_err(Into::into)).is_err() || failed {
                return;
            }
        }
    });
    receiver
}

pub(super) struct Stdio;

impl Sink for Stdio {
    async fn write(&self, stream: Stream, bytes: Vec<u8>) -> Result<()> {
        let file = match stream {
            Stream::Stdout => stdout(),
            Stream::Stderr => stderr(),
        };
        let writing = tokio::task::spawn_blocking(move || {
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                rest = &rest[when_ready(file, PollFlags::OUT, || rustix::io::write(file, rest))?..];
            }
            Ok(())
        });
        match writing.await? {
            Err(Errno::PIPE) => Err(Caught::CLOSED_PIPE.into()),
            written => written.context("cannot write the command's output"),
        }
    }
}

fn when_ready(
    file: BorrowedFd,
    ready: PollFlags,
    mut attempt: impl FnMut() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match attempt() {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => {
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&file, ready)], None))?;
            }
            outcome => return outcome,
        }
    }
}
