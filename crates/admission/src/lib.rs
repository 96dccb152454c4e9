//! Everything scarce that projects share, and how each gets its turn at it.
//!
//! One rule keeps a project from stalling the others: no permit that projects compete for is held
//! while waiting for a guest or a client. Work that must wait for one takes only a permit of its own
//! project's.
//!
//! | Scarce | Shared out by |
//! |---|---|
//! | Launches, captures and readers of old checkpoints | [`NodeAdmission`] |
//! | Builds, open requests and request bodies | [`ServerAdmission`] |
//! | Room for sandboxes, among requests that will wait for it | [`Queue`] |
//! | The host's memory | The node's `admission::memory` |
//! | CPU time | The node's `admission::shares` |
//! | The store's disk, and its speed | The node's `admission::disk_guard` |

mod queue;
mod semaphore;

pub use self::queue::Queue;
pub use self::semaphore::{FairSemaphore, Permit};

const INSPECTIONS: u64 = 4;
const BUILDS: u64 = 4;
/// Half of what a listener takes.
pub const OPEN_REQUESTS: u64 = 4096;
const BODY_BYTES: u64 = 64 << 20;

/// Work that is partly the host's and partly a guest's.
pub struct Work {
    /// For all of it, so that a project's burst does not starve itself into timing out.
    pub own: FairSemaphore,
    /// For the host's part. One project cannot take more than half.
    pub shared: FairSemaphore,
}

impl Work {
    fn new(each: u64) -> Self {
        Self { own: FairSemaphore::per_project(each), shared: FairSemaphore::new(2 * each, each) }
    }
}

pub struct NodeAdmission {
    pub launches: Work,
    /// Each holds its changed pages in memory until they are packed.
    pub captures: Work,
    pub standbys: FairSemaphore,
    pub inspections: FairSemaphore,
}

impl NodeAdmission {
    pub fn new(cpus: u64) -> Self {
        Self {
            launches: Work::new(4 * cpus),
            captures: Work::new(cpus.clamp(2, 8)),
            standbys: FairSemaphore::per_project(cpus.div_ceil(2)),
            inspections: FairSemaphore::per_project(INSPECTIONS),
        }
    }
}

/// On one machine, or on each replica.
pub struct ServerAdmission {
    /// Each has one VM at a time.
    pub builds: FairSemaphore,
    pub requests: FairSemaphore,
    /// In bytes, of bodies that are read whole and are still arriving.
    pub bodies: FairSemaphore,
    /// For the sandbox that signed a URL. They are by the client's address, as it shows no key.
    pub searches: FairSemaphore,
    pub room: Queue,
}

impl Default for ServerAdmission {
    fn default() -> Self {
        Self {
            builds: FairSemaphore::per_project(BUILDS),
            requests: FairSemaphore::per_project(OPEN_REQUESTS),
            bodies: FairSemaphore::per_project(BODY_BYTES),
            searches: FairSemaphore::new(1, 1),
            room: Queue::default(),
        }
    }
}
