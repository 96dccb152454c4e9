//! What a build needs of the server.

use std::collections::BTreeMap;
use std::fs::File;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use warren_model::Result;
use warren_protocol::Mount;

use crate::{ByteStream, Config, ImportTarget};

/// Checkpoints are named by id, and hold only a disk. Each one that a method returns must last
/// until the build ends. A cache must serve only one project: its keys are not secret.
#[async_trait]
pub trait Backend: Send + Sync {
    async fn cached(&self, key: &str) -> Result<Option<String>>;
    /// The checkpoint and config that the name now points to.
    async fn template(&self, name: &str) -> Result<Option<(String, Config)>>;
    /// A checkpoint of an empty file system, the same each time.
    async fn empty_disk(&self) -> Result<String>;
    async fn upload(&self, id: &str) -> Result<File>;
    async fn launch(&self, checkpoint: &str, network: Network) -> Result<Box<dyn Sandbox>>;
    fn report(&self, event: Event<'_>);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    /// What the build's policy allows.
    Allowed,
    None,
}

/// A build's VM. Dropping it ends the VM, even in the middle of a call.
#[async_trait]
pub trait Sandbox: Send {
    /// Streams stdout and stderr to `output`, kills leftover processes, and returns the exit code.
    async fn run(
        &mut self,
        process: &Process,
        output: &mut (dyn for<'a> FnMut(&'a [u8]) + Send),
    ) -> Result<i32>;
    /// An error from the stream is returned as it is.
    async fn unpack(&mut self, placement: &ImportTarget, archive: ByteStream) -> Result<()>;
    /// Archives the target of `path` under that name. The archive is empty if it does not exist.
    async fn pack(&mut self, path: &str) -> Result<ByteStream>;
    async fn mount(&mut self, mounts: Vec<Mount>) -> Result<()>;
    /// Undoes `mount`, and erases what was staged for it.
    async fn unmount(&mut self) -> Result<()>;
    /// Checkpoints the disk into the cache, replacing any entry for `key`. The VM keeps running.
    async fn capture(&mut self, key: &str) -> Result<String>;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub cwd: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_s: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event<'a> {
    /// A step begins. Each `FROM` counts as one, and the first is number 1.
    Step {
        number: usize,
        total: usize,
        summary: &'a str,
    },
    /// The step's result was in the cache.
    Cached,
    Download {
        bytes: u64,
        total: u64,
    },
    Output(&'a [u8]),
    Warning(&'a str),
}
