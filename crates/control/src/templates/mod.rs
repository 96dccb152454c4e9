//! Templates. A template is a name that points to a version: `builds` makes versions, `names` lists
//! and tags them, and `boots` starts each once, so that a create only has to load its memory.

mod boot_locks;
mod boots;
mod build_backend;
mod build_log;
mod build_network;
mod builds;
mod built_in;
mod dockerfiles;
mod first_builds;
mod names;
mod running_builds;
mod shared_builds;
pub(crate) mod upload_files;
mod uploads;

use std::path::Path;
use std::sync::Arc;

use warren_admission::ServerAdmission;
use warren_recipe::AddressRule;

use self::boot_locks::BootLocks;
pub use self::dockerfiles::is_built_in;
use self::first_builds::FirstBuilds;
use self::running_builds::Builds;
use self::upload_files::Uploads;
use crate::database::Database;
use crate::tasks::Tasks;
use crate::{Fleet, Operations};

pub struct Templates {
    db: Arc<Database>,
    fleet: Arc<Fleet>,
    operations: Arc<Operations>,
    admission: Arc<ServerAdmission>,
    tasks: Tasks,
    /// Where images may be pulled from.
    addresses: AddressRule,
    boot_locks: BootLocks,
    builds: Builds,
    first_builds: FirstBuilds,
    pub(crate) uploads: Uploads,
}

impl Templates {
    /// Uploads and pulled images are kept in unlinked temporary files under `scratch`.
    pub(crate) fn new(
        db: Arc<Database>,
        fleet: Arc<Fleet>,
        operations: Arc<Operations>,
        admission: Arc<ServerAdmission>,
        tasks: Tasks,
        addresses: AddressRule,
        scratch: &Path,
    ) -> Self {
        let (boot_locks, builds, first_builds) = Default::default();
        let uploads = Uploads::new(scratch.into());
        Self {
            db,
            fleet,
            operations,
            admission,
            tasks,
            addresses,
            boot_locks,
            builds,
            first_builds,
            uploads,
        }
    }
}
