//! Shares out what the kernel meters: the host's memory, CPU time and disk. Whatever is counted in
//! permits is in [`warren_admission`].

pub(crate) mod disk_guard;
pub(crate) mod live_disk;
pub(crate) mod memory;
pub(crate) mod shares;
