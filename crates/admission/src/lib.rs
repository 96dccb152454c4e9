//! Admission control: shares scarce resources fairly among projects.
//!
//! One rule keeps a project from stalling the others: no permit that projects compete for is held
//! while waiting for a guest or a client. Work that must wait for one takes only a per-project
//! permit.
//!
//! | Scarce | Shared out by |
//! |---|---|
//! | Launches, captures, exports and readers of old checkpoints | [`NodeAdmission`] |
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
const TRANSFERS: u64 = 2;
const BUILDS: u64 = 4;
/// For each project: half of a listener's connection limit.
pub const OPEN_REQUESTS: u64 = 4096;
const BODY_BYTES: u64 = 64 << 20;

/// Permits for work that runs partly on the host and partly in a guest.
pub struct Work {
    /// Per project, and held throughout, so that a project's burst queues instead of timing out.
    pub own: FairSemaphore,
    /// Shared by all projects, and held only for the host's part. One project cannot take more than
    /// half.
    pub shared: FairSemaphore,
}

impl Work {
    fn new(each: u64) -> Self {
        Self { own: FairSemaphore::per_project(each), shared: FairSemaphore::new(2 * each, each) }
    }
}

pub struct NodeAdmission {
    pub launches: Work,
    /// Each capture holds its changed pages in memory until they are packed.
    pub captures: Work,
    pub standbys: FairSemaphore,
    pub inspections: FairSemaphore,
    /// Exports and imports, each of which has a thread that waits for its client.
    pub transfers: FairSemaphore,
}

impl NodeAdmission {
    pub fn new(cpus: u64) -> Self {
        Self {
            launches: Work::new(4 * cpus),
            captures: Work::new(cpus.clamp(2, 8)),
            standbys: FairSemaphore::per_project(cpus.div_ceil(2)),
            inspections: FairSemaphore::per_project(INSPECTIONS),
            transfers: FairSemaphore::per_project(TRANSFERS),
        }
    }

    /// How many wait in each queue.
    pub fn waiting(&self) -> [(&'static str, u64); 5] {
        let for_work = |work: &Work| work.own.waiting() + work.shared.waiting();
        [
            ("launches", for_work(&self.launches)),
            ("captures", for_work(&self.captures)),
            ("standbys", self.standbys.waiting()),
            ("inspections", self.inspections.waiting()),
            ("transfers", self.transfers.waiting()),
        ]
    }
}

/// The limits of one server process. In a cluster, each replica has its own.
pub struct ServerAdmission {
    /// Each build runs one VM at a time.
    pub builds: FairSemaphore,
    pub requests: FairSemaphore,
    /// Counts the bytes of request bodies that are being buffered.
    pub bodies: FairSemaphore,
    /// Searches for the sandbox that signed an E2B URL. Keyed by client address, as there is no API
    /// key.
    pub searches: FairSemaphore,
    pub room: Queue,
}

impl ServerAdmission {
    /// How many wait in each queue.
    pub fn waiting(&self) -> [(&'static str, u64); 3] {
        let Self { builds, bodies, room, .. } = self;
        [("builds", builds.waiting()), ("bodies", bodies.waiting()), ("room", room.waiting())]
    }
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
