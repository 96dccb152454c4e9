//! How a pager asks the server for pages of a checkpoint that is still being downloaded.
//!
//! A request is a line of JSON on a Unix socket. The reply is one byte, an [`Answer`], and then the
//! pages if it has them. A pager may be a release older than the server, so this only grows.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// In the store. Only a cluster's node has one.
pub const SOCKET: &str = "pages.sock";
/// After this long, the pager checks that the VMM still waits, and asks again.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub checkpoint: String,
    pub first_page: u32,
    pub bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Pages = 0,
    Later = 1,
    Never = 2,
}

pub(crate) struct Client {
    socket: PathBuf,
    connection: Option<UnixStream>,
}

impl Client {
    pub(crate) fn new(store: &Path) -> Self {
        Self { socket: store.join(SOCKET), connection: None }
    }

    pub(crate) fn read(&mut self, checkpoint: &str, first_page: u32, buffer: &mut [u8]) -> Answer {
        let request = Request { checkpoint: checkpoint.into(), first_page, bytes: buffer.len() };
        match self.exchange(&request, buffer) {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::NotFound => Answer::Never,
            Err(_) => Answer::Later,
        }
    }

    fn exchange(&mut self, request: &Request, buffer: &mut [u8]) -> io::Result<Answer> {
        let mut server =
            self.connection.take().map_or_else(|| UnixStream::connect(&self.socket), Ok)?;
        server.set_read_timeout(Some(SILENCE_LIMIT))?;
        server.write_all(&[serde_json::to_vec(request)?.as_slice(), b"\n"].concat())?;
        let mut byte = [0];
        server.read_exact(&mut byte)?;
        let answer = [Answer::Pages, Answer::Later].into_iter().find(|it| *it as u8 == byte[0]);
        if answer == Some(Answer::Pages) {
            server.read_exact(buffer)?;
        }
        self.connection = Some(server);
        Ok(answer.unwrap_or(Answer::Never))
    }
}
