//! Loads a guest's memory by copying it, for a Firecracker that may not map it from a file.
//!
//! Only versions with the [balloon's flaw](super::has_balloon_flaw) read the snapshots of Warren
//! 0.1, whose guests all have a balloon. The flaw is in code that runs only for memory that is
//! mapped from a file. With its `Uffd` backend, Firecracker makes anonymous memory instead, and
//! sends us a userfaultfd with which to fill it. We fill all of it before the guest runs and then
//! let go, which leaves memory like that of a booted guest: nothing has to stay behind and serve
//! its pages.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde::Deserialize;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use crate::error::{Result, Step, blocking};

/// In the jail's root.
pub(super) const SOCKET: &str = "memory.sock";
const UFFDIO_COPY: libc::c_ulong = 0xC028_AA03;
const UFFDIO_UNREGISTER: libc::c_ulong = 0x8010_AA01;
const CHUNK_BYTES: u64 = 2 << 20;
/// A guest has two regions at most, and each takes under 200 bytes.
const MAX_HANDSHAKE_BYTES: usize = 4096;

/// A part of the image, and where Firecracker wants it.
#[derive(Deserialize)]
struct Region {
    base_host_virt_addr: u64,
    size: u64,
    offset: u64,
}

pub(super) struct Loader {
    listener: UnixListener,
    image: File,
}

impl Loader {
    /// `uid` is the VMM's.
    pub(super) fn listen(root: &Path, uid: u32, image: File) -> Result<Self> {
        let listen = || {
            let setting = std::fs::read_to_string("/proc/sys/vm/unprivileged_userfaultfd");
            if !Path::new("/dev/userfaultfd").exists() && setting.is_ok_and(|it| it.trim() == "0") {
                return Err(io::Error::other("set the sysctl vm.unprivileged_userfaultfd to 1"));
            }
            let root = File::open(root)?;
            let path = crate::process::path_of(&root).join(SOCKET);
            let listener = UnixListener::bind(&path)?;
            std::os::unix::fs::lchown(path, Some(uid), Some(uid)).map(|()| listener)
        };
        Ok(Self { listener: listen().step("offer Firecracker the guest's memory")?, image })
    }

    /// Runs beside the request that loads the snapshot, which may wait for these pages.
    pub(super) async fn fill(self) -> Result<()> {
        let handshake = async {
            let (stream, _) = self.listener.accept().await?;
            stream.async_io(Interest::READABLE, || receive(&stream)).await
        };
        let (regions, memory) = handshake.await.step("hear where the guest's memory goes")?;
        blocking(move || {
            let filled = regions.iter().try_for_each(|it| fill(it, &self.image, &memory));
            filled.step("copy the guest's memory")
        })
        .await
    }
}

fn receive(stream: &UnixStream) -> io::Result<(Vec<Region>, OwnedFd)> {
    let mut text = [0; MAX_HANDSHAKE_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut text)];
    let length = recvmsg(stream, buffers, &mut attached, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let memory = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let memory = memory.ok_or_else(|| io::Error::other("no userfaultfd came"))?;
    Ok((serde_json::from_slice(&text[..length])?, memory))
}

fn fill(region: &Region, image: &File, memory: &OwnedFd) -> io::Result<()> {
    let end = region.offset.saturating_add(region.size).min(image.metadata()?.len());
    let mut buffer = vec![0; CHUNK_BYTES as usize];
    // Holes are left out: anonymous memory reads as zeros.
    for data in warren_store::data_ranges(image, end)? {
        for offset in (data.start.max(region.offset)..data.end).step_by(CHUNK_BYTES as usize) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(data.end - offset) as usize];
            image.read_exact_at(chunk, offset)?;
            let target = region.base_host_virt_addr.wrapping_add(offset - region.offset);
            let mut copy = [target, chunk.as_ptr() as u64, chunk.len() as u64, 0, 0];
            // SAFETY: `copy` has the layout of `struct uffdio_copy`. The kernel reads `chunk`, and
            // of our memory writes only the last field of `copy`.
            check(unsafe { libc::ioctl(memory.as_raw_fd(), UFFDIO_COPY, copy.as_mut_ptr()) })?;
        }
    }
    let range = [region.base_host_virt_addr, region.size];
    // SAFETY: `range` has the layout of `struct uffdio_range`, which the kernel only reads.
    check(unsafe { libc::ioctl(memory.as_raw_fd(), UFFDIO_UNREGISTER, range.as_ptr()) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
