//! Uploads on this machine. Each is an unlinked temporary file, so none outlives the server.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufWriter};
use warren_model::{Code, Error, ProjectId, Result};
use warren_node_api::ByteStream;

/// Both limits count uploads that are still arriving.
const PER_PROJECT: usize = 200;
const BYTES_PER_PROJECT: u64 = 32 << 30;
/// Longer than a build may take.
pub(crate) const UPLOADS_KEPT: Duration = Duration::from_secs(6 * 3600);
/// Left free on the host, for the database.
const RESERVE_BYTES: u64 = 256 << 20;
/// How much is written between checks of the quota and the free space.
const STRETCH_BYTES: u64 = 4 << 20;

/// An upload, and when it was last used.
type Kept = (Arc<Stored>, Instant);

pub(crate) struct Uploads {
    /// Where the temporary files are created.
    pub scratch: PathBuf,
    /// Complete uploads, by project and id.
    pub(super) whole: Mutex<HashMap<(ProjectId, String), Kept>>,
    open: Mutex<Vec<Weak<Stored>>>,
}

pub(super) struct Stored {
    file: File,
    pub project: ProjectId,
    pub bytes: AtomicU64,
}

pub(super) fn unwritable(error: io::Error) -> Error {
    let code =
        if error.kind() == ErrorKind::StorageFull { Code::HostDiskFull } else { Code::Internal };
    code.because(format!("cannot write in the server's data directory: {error}"))
}

pub(super) fn lapsed(id: &str) -> Error {
    Code::NotFound
        .because(format!("there is no upload {id:?}; it may have lapsed, so send it again"))
}

pub(super) fn check_quota(sizes: &[u64]) -> Result<()> {
    if sizes.len() > PER_PROJECT || sizes.iter().sum::<u64>() > BYTES_PER_PROJECT {
        return Err(Code::QuotaExceeded.because(format!(
            "a project may have {PER_PROJECT} uploads, of {} GiB in all; delete some",
            BYTES_PER_PROJECT >> 30
        )));
    }
    Ok(())
}

impl Stored {
    pub(super) fn open(&self) -> Result<File> {
        let file = self.file.try_clone();
        file.map_err(|error| Code::NoCapacity.because(format!("cannot open the upload: {error}")))
    }
}

impl Uploads {
    pub(crate) fn new(scratch: PathBuf) -> Self {
        Self { scratch, whole: Mutex::default(), open: Mutex::default() }
    }

    pub(crate) fn forget_unused(&self) {
        self.whole.lock().retain(|_, (_, used)| used.elapsed() < UPLOADS_KEPT);
    }

    pub(super) fn find(&self, project: &ProjectId, id: &str) -> Result<Arc<Stored>> {
        let mut whole = self.whole.lock();
        let (stored, used) =
            whole.get_mut(&(project.clone(), id.into())).ok_or_else(|| lapsed(id))?;
        *used = Instant::now();
        Ok(stored.clone())
    }

    pub(super) async fn receive(
        &self,
        project: &ProjectId,
        mut content: ByteStream,
    ) -> Result<Arc<Stored>> {
        let file = tempfile::tempfile_in(&self.scratch).map_err(unwritable)?;
        let writer = tokio::fs::File::from_std(file.try_clone().map_err(unwritable)?);
        let mut writer = BufWriter::with_capacity(256 << 10, writer);
        let stored = Arc::new(Stored { file, project: project.clone(), bytes: AtomicU64::new(0) });
        self.open.lock().push(Arc::downgrade(&stored));
        self.check_room(project)?;
        while let Some(chunk) = content.try_next().await? {
            let before = stored.bytes.fetch_add(chunk.len() as u64, Relaxed);
            if before % STRETCH_BYTES + chunk.len() as u64 >= STRETCH_BYTES {
                self.check_room(project)?;
            }
            writer.write_all(&chunk).await.map_err(unwritable)?;
        }
        writer.flush().await.map_err(unwritable).map(|()| stored)
    }

    fn check_room(&self, project: &ProjectId) -> Result<()> {
        let sizes: Vec<_> = {
            let mut open = self.open.lock();
            open.retain(|stored| stored.strong_count() > 0);
            let own =
                open.iter().filter_map(Weak::upgrade).filter(|stored| stored.project == *project);
            own.map(|stored| stored.bytes.load(Relaxed)).collect()
        };
        check_quota(&sizes)?;
        let disk = rustix::fs::statvfs(&self.scratch).map_err(|error| unwritable(error.into()))?;
        if disk.f_bavail * disk.f_frsize < RESERVE_BYTES {
            return Err(unwritable(ErrorKind::StorageFull.into()));
        }
        Ok(())
    }
}
