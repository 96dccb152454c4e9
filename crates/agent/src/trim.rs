//! Tells the host which parts of the root disk are unused. Firecracker's disk does not support
//! discard, so this is the only way for the host to reclaim the space of deleted files.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use warren_files::connection::Connection;
use warren_files::failure::{Context, Result};
use warren_protocol::Reply;

use crate::machine::Machine;

const FIFREEZE: libc::Ioctl = 0xC004_5877_u32 as libc::Ioctl;
const FITHAW: libc::Ioctl = 0xC004_5878_u32 as libc::Ioctl;
const FS_IOC_GETFSMAP: libc::Ioctl = 0xC0C0_583B_u32 as libc::Ioctl;
const SPECIAL_OWNER: u32 = 0x10;
const LAST: u32 = 0x20;
const OWNER_FREE: u64 = 1;
const BATCH: usize = 256;
const SMALLEST_BYTES: u64 = 64 << 10;

/// The kernel's `struct fsmap`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Stretch {
    device: u32,
    flags: u32,
    start: u64,
    owner: u64,
    offset: u64,
    length: u64,
    reserved: [u64; 3],
}

/// The kernel's `struct fsmap_head`, with room for its answer.
#[repr(C)]
struct Query {
    flags: [u32; 2],
    capacity: u32,
    found: u32,
    reserved: [u64; 6],
    after: Stretch,
    until: Stretch,
    stretches: [Stretch; BATCH],
}

/// While this exists the file system is flushed, and its writers wait.
struct Frozen<'a>(&'a File);

impl<'a> Frozen<'a> {
    fn new(root: &'a File) -> io::Result<Self> {
        // SAFETY: this request ignores its argument.
        match unsafe { libc::ioctl(root.as_raw_fd(), FIFREEZE, 0) } {
            0 => Ok(Self(root)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn free_space(&self) -> io::Result<Vec<Range<u64>>> {
        let (mut free, mut after) = (Vec::new(), Stretch::default());
        let (device, flags, start, owner, offset) = (!0, !0, !0, !0, !0);
        let until = Stretch { device, flags, start, owner, offset, ..Stretch::default() };
        loop {
            let (capacity, stretches) = (BATCH as u32, [Stretch::default(); BATCH]);
            let mut query = Query {
                flags: [0; 2],
                capacity,
                found: 0,
                reserved: [0; 6],
                after,
                until,
                stretches,
            };
            // SAFETY: `query` has the kernel's layout, and room for `capacity` records.
            if unsafe { libc::ioctl(self.0.as_raw_fd(), FS_IOC_GETFSMAP, &raw mut query) } < 0 {
                return Err(io::Error::last_os_error());
            }
            let found = &query.stretches[..query.found as usize];
            let is_free = |it: &&Stretch| {
                it.flags & SPECIAL_OWNER != 0
                    && it.owner == OWNER_FREE
                    && it.length >= SMALLEST_BYTES
            };
            free.extend(found.iter().filter(is_free).map(|it| it.start..it.start + it.length));
            match found.last() {
                Some(last) if last.flags & LAST == 0 => after = *last,
                _ => return Ok(free),
            }
        }
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        // SAFETY: this request ignores its argument.
        unsafe { libc::ioctl(self.0.as_raw_fd(), FITHAW, 0) };
    }
}

pub(crate) fn offer_free_space(host: &Connection, machine: &Machine) -> Result<()> {
    // Freezing and thawing each write the superblock.
    machine.changes.expect_own_sectors();
    let offered = offer_while_frozen(host, &machine.root);
    machine.changes.expect_own_sectors();
    offered
}

fn offer_while_frozen(host: &Connection, root: &File) -> Result<()> {
    let frozen = Frozen::new(root).context("freezing the file system")?;
    let mut batch = host.batch();
    for range in frozen.free_space().context("finding the disk's free space")? {
        batch.push(&Reply::Free(range))?;
    }
    batch.finish(&Reply::Done)?;
    // Stay frozen, with no timeout: the host may be erasing ranges until it disconnects.
    io::copy(&mut &host.socket, &mut io::sink()).map(drop).context("the host")
}
