//! What the server asks of a worker, in its one argument.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Owns every volume's files, on every node. It is just below the range of VMMs and workers.
pub(crate) const OWNER: u32 = 0x6FFF_FFFF;

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    /// Serves one guest on the listener that is standard input. Before each change it writes the
    /// volume's index to standard output, a socket, and waits for a byte in reply.
    Nfs(Vec<(Home, Access)>),
    /// Answers one file request on standard input.
    Request(Home, Access),
    Copy {
        from: Home,
        to: Home,
    },
    Empty(Home),
}

/// A volume's own folder, which only root can enter.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Home(pub PathBuf);

impl Home {
    pub(crate) fn files(&self) -> PathBuf {
        self.0.join("files")
    }

    pub(crate) fn usage(&self) -> PathBuf {
        self.0.join("usage")
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Access {
    pub id: String,
    pub size_mib: u32,
    pub read_only: bool,
}
