//! What a host needs before it can run a guest: programs, a VMM, the guest's kernel and initramfs,
//! and the disk of the `base` template.
//!
//! Every function blocks, and those that make something need root. Each may be repeated,
//! interrupted or run twice at once. When its work is already done it returns quickly and uses no
//! network, so the server calls them at every start.

mod bzimage;
mod cpio;
mod debian;
mod empty_disk;
mod firecracker;
mod guest;
mod kernel;
mod process;
mod programs;
mod staging;

pub use debian::{Flavour, build_debian_disk};
pub use empty_disk::format_empty_disk;
pub use firecracker::{Firecracker, find_firecracker, install_firecracker};
pub use guest::{Guest, prepare_guest};
pub use programs::{Program, find_qemu, install_programs, install_qemu, missing_programs};

/// Receives a short line for the user at each step.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}
