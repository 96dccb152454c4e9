//! File handles. One says all that is needed to find its file again, on any node and at any time.
//! A guest can forge them, and gains nothing: each leads into a volume that it has anyway.

#![allow(unsafe_code)]

use std::fs::{File, Metadata};
use std::os::fd::AsRawFd;
use std::time::UNIX_EPOCH;

use nfs3_types::nfs3::nfs_fh3;
use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Handle {
    /// A hash of its id.
    pub volume: u64,
    /// Who every file seems to belong to, under this mount.
    pub uid: u32,
    pub gid: u32,
    /// Both are 0 for the root, so that a mount outlives a restore from a backup.
    pub inode: u64,
    pub generation: u64,
}

impl Handle {
    pub(super) fn decode(handle: &nfs_fh3) -> Option<Self> {
        let (&[volume, owner, inode, generation], []) = handle.data.as_chunks() else {
            return None;
        };
        let [volume, owner, inode, generation] =
            [volume, owner, inode, generation].map(u64::from_be_bytes);
        Some(Self { volume, uid: (owner >> 32) as u32, gid: owner as u32, inode, generation })
    }

    pub(super) fn encode(self) -> nfs_fh3 {
        let owner = u64::from(self.uid) << 32 | u64::from(self.gid);
        let words = [self.volume, owner, self.inode, self.generation];
        nfs_fh3 { data: words.map(u64::to_be_bytes).concat().into() }
    }
}

/// Tells a file from earlier ones that had its inode's number.
pub(super) fn generation(file: &File, metadata: &Metadata) -> u64 {
    #[repr(C)]
    struct KernelHandle {
        length: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    let (mut handle, mut mount) = (KernelHandle { length: 128, kind: 0, bytes: [0; 128] }, 0_i32);
    // SAFETY: the kernel writes one integer to `mount`, and at most `length` bytes to `bytes`.
    let status = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            file.as_raw_fd(),
            c"".as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    };
    if status == 0 {
        return xxh3_64(&handle.bytes);
    }
    // overlayfs gives no handles.
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    born.unwrap_or_default().as_nanos() as u64
}
