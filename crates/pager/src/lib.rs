//! The pager: a process that serves checkpoints' memory as files, page by page, through FUSE.
//!
//! A VMM maps such a file privately. The kernel asks for a page when a guest first touches it, and
//! keeps it in the page cache, where the checkpoint's other VMs share it. So a launch costs what
//! the guest touches, not what it holds.
//!
//! A server starts its own pager, and talks to it only through the file system. The pager outlives
//! the server, and exits when the last VM has let go of its files. It reads the store's layers
//! itself. For a checkpoint that is still being downloaded it asks whichever server is running.

mod filesystem;
pub mod forward;
mod image;
mod requester;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc;

use fuser::{Config, INodeNo, Session, SessionACL};

use self::filesystem::Images;
pub use self::filesystem::file_name;

/// Serves until the file system is gone. `device` is `/dev/fuse`, mounted already.
pub fn serve(device: OwnedFd, store: &Path) -> io::Result<()> {
    let (closed, to_drop) = mpsc::channel();
    let mut config = Config::default();
    // More than the CPUs, since a thread may wait for the disk.
    config.n_threads = Some((2 * std::thread::available_parallelism()?.get()).min(16));
    let session = Session::from_fd(Images::new(store, closed), device, SessionACL::All, config)?;
    let notifier = session.notifier();
    // This frees a file's page cache. It may wait for a request, so it has a thread of its own.
    std::thread::Builder::new().spawn(move || {
        to_drop.iter().for_each(|name| drop(notifier.inval_entry(INodeNo::ROOT, &name)));
    })?;
    session.run()
}
