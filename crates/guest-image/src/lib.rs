//! What a host needs before it can run a guest: Firecracker, the guest's kernel and initramfs,
//! and the disk of the `base` template. A release carries the guest in its bundle; without one, it
//! is made from Debian's archive.
//!
//! Every function blocks, and those that make something need root. Each may be repeated,
//! interrupted or run twice at once. When its work is already done it returns quickly and uses no
//! network, so the server calls them at every start.

mod bundle;
mod bzimage;
mod cpio;
mod debian;
mod empty_disk;
mod firecracker;
mod guest;
mod kernel;
mod make_bundle;
mod mirror;
mod process;
mod staging;

pub use debian::build_base_disk;
pub use empty_disk::format_empty_disk;
pub use firecracker::{Firecracker, Release};
pub use guest::{Guest, prepare_guest};
pub use make_bundle::make_bundle;
pub use mirror::Mirror;
pub use staging::copy_tree;
pub use warren_programs::Progress;

fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}
