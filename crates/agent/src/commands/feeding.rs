//! Writes to a command's stdin: first the input from its spec, then the data of each `Stdin`
//! request, never interleaved.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::mem;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};
use warren_files::connection::{BATCH_BYTES, Connection, PEER_CHECK_INTERVAL};
use warren_files::failure::{Context, Result};

use super::command::Command;
use super::input::Input;
use crate::{kernel, spawn_thread};

/// Fits in any empty pipe or terminal, so writing it cannot block.
const SMALL_INPUT_BYTES: usize = 2048;
/// Ctrl-D. A terminal cannot be half-closed, so this signals EOF to its reader.
const END_OF_FILE: &[u8] = b"\x04";

impl Command {
    /// Writes the initial input from the command's spec, without waiting for it to be read.
    pub(super) fn supply(self: &Arc<Self>, text: String, close: bool) -> Result<()> {
        let small = text.len() <= SMALL_INPUT_BYTES;
        let mut input = self.input.lock();
        input.first = text.into_bytes();
        input.close_after_first = close && !self.has_terminal();
        if small {
            self.write_first(&mut input);
            return Ok(());
        }
        let command = self.clone();
        spawn_thread(move || command.write_first(&mut command.input.lock()))
    }

    fn write_first(&self, input: &mut Input) {
        let first = mem::take(&mut input.first);
        // A command is free to leave its input unread.
        let _ = self.write(input, &first, None);
        if input.close_after_first {
            input.close();
        }
    }

    pub(crate) fn feed(&self, host: &Connection, close: bool) -> Result<()> {
        let mut input = loop {
            match self.input.try_lock_for(PEER_CHECK_INTERVAL) {
                Some(input) => break input,
                None => host.check_peer()?,
            }
        };
        self.write_first(&mut input);
        self.open_input(&input)?;
        let mut run = host.receive()?;
        let mut buffer = vec![0; BATCH_BYTES];
        while let length @ 1.. = run.read(&mut buffer).context("the input")? {
            self.write(&input, &buffer[..length], Some(host))?;
        }
        if close && self.has_terminal() {
            self.write(&input, END_OF_FILE, Some(host))?;
        } else if close || self.state.lock().status.is_some() {
            input.close();
        }
        Ok(())
    }

    fn open_input<'a>(&self, input: &'a Input) -> Result<&'a File> {
        if self.state.lock().status.is_some() {
            return Err(self.conflict("has ended"));
        }
        input.file.as_ref().ok_or_else(|| self.conflict("has its input closed"))
    }

    fn write(&self, input: &Input, mut bytes: &[u8], host: Option<&Connection>) -> Result<()> {
        while !bytes.is_empty() {
            let mut file = self.open_input(input)?;
            match file.write(bytes) {
                Ok(length) => bytes = &bytes[length..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let mut room = [PollFd::new(file, PollFlags::OUT)];
                    kernel::poll(&mut room, Some(PEER_CHECK_INTERVAL)).context("the input")?;
                    if room[0].revents().contains(PollFlags::HUP) {
                        return Err(self.conflict("has closed its terminal"));
                    }
                    host.map_or(Ok(()), Connection::check_peer)?;
                }
                Err(_) => return Err(self.conflict("has closed its input")),
            }
        }
        Ok(())
    }
}
