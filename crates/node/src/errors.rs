//! Converts errors from the store, the VMM and the kernel into API errors.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use warren_model::{Code, Error, Result};

pub trait Explain<T> {
    fn explain(self) -> Result<T>;
}

impl<T> Explain<T> for warren_store::Result<T> {
    fn explain(self) -> Result<T> {
        use warren_store::Error::{BadExport, Damaged, Full, Io, Missing};
        self.map_err(|error| match &error {
            Missing(_) => Code::CheckpointNotFound.because(format!("{error}; it may have just been deleted")),
            Damaged { file, what } => Code::CheckpointDamaged.because(format!(
                "the checkpoint is damaged ({}: {what}); use another checkpoint, or restore a backup",
                file.file_name().unwrap_or_default().display()
            )),
            BadExport(_) => Code::InvalidRequest.because(&error),
            Full => disk_full(),
            Io { cause, .. } => of_kernel(cause, &error, Code::Internal),
        })
    }
}

impl<T> Explain<T> for warren_vmm::Result<T> {
    fn explain(self) -> Result<T> {
        use warren_vmm::Error::{Exited, Io, Refused, Store, TooOld};
        self.or_else(|error| match error {
            Store(error) => Err(error).explain(),
            Io { ref cause, .. } => Err(of_kernel(cause, &error, Code::VmFailed)),
            Refused { .. } | Exited(_) | TooOld { .. } => Err(Code::VmFailed.because(error)),
        })
    }
}

impl<T> Explain<T> for io::Result<T> {
    fn explain(self) -> Result<T> {
        self.map_err(|error| of_kernel(&error, &error, Code::Internal))
    }
}

fn disk_full() -> Error {
    Code::HostDiskFull.because(
        "the host's disk is full; delete sandboxes or checkpoints, or free some space on the host",
    )
}

fn of_kernel(cause: &io::Error, whole: &dyn Display, otherwise: Code) -> Error {
    // A download or an upload has explained its own failure.
    if let Some(error) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
        return error.clone();
    }
    match Errno::from_io_error(cause) {
        Some(Errno::NOSPC | Errno::DQUOT) => disk_full(),
        Some(Errno::MFILE | Errno::NFILE) => {
            Code::NoCapacity.because(format!("the host is out of file descriptors: {whole}"))
        }
        Some(Errno::NOMEM | Errno::AGAIN) => {
            Code::NoCapacity.because(format!("the host is out of memory or processes: {whole}"))
        }
        _ => otherwise.because(whole),
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Code::Internal.because(error))?
}
