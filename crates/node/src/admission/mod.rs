//! Shares the host's memory, CPU time and disk among projects. Concurrency limits, which are
//! counted in permits, are in [`warren_admission`].

pub(crate) mod disk_guard;
pub(crate) mod live_disk;
pub(crate) mod memory;
pub(crate) mod shares;
