//! Safe wrappers for the system calls that `rustix` lacks, or makes awkward.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::time::Duration;

use rustix::event::{PollFd, Timespec};
use rustix::io::retry_on_intr;
use rustix::thread::{capabilities, set_capabilities};

/// Returns whether any descriptor became ready within `limit`.
pub fn poll(descriptors: &mut [PollFd<'_>], limit: Option<Duration>) -> io::Result<bool> {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    Ok(retry_on_intr(|| rustix::event::poll(descriptors, limit.as_ref()))? > 0)
}

/// Makes this user the owner of all that the calling thread creates from now on. The thread keeps
/// root's access.
pub fn create_files_as(uid: u32, gid: u32) -> io::Result<()> {
    thread_local!(static OWNER: Cell<(u32, u32)> = const { Cell::new((0, 0)) });
    if OWNER.replace((uid, gid)) == (uid, gid) {
        return Ok(());
    }
    let powers = capabilities(None)?;
    // SAFETY: both calls take plain numbers, and change only this thread's credentials.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
    Ok(set_capabilities(None, powers)?)
}
