//! Errors, each of which names the step that failed.

use std::io;
use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}")]
    Io { step: &'static str, cause: io::Error },
    #[error("the VMM refused `{request}`: {reason}")]
    Refused { request: String, reason: String },
    #[error("the VMM exited{0}")]
    Exited(String),
    #[error("{program} is version {version}, and Warren needs {oldest} or later")]
    TooOld { program: PathBuf, version: String, oldest: semver::Version },
    #[error(transparent)]
    Store(#[from] warren_store::Error),
}

pub(crate) trait Step<T> {
    /// Names the step that failed, in words that follow "cannot".
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Io { step, cause: cause.into() })
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.step("finish a step on another thread")?
}
