//! The folder of all volumes, as the server uses it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, chown};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use warren_model::IdKind;

use crate::job::{Access, Home, Job, OWNER};

const RESTART_DELAY: Duration = Duration::from_millis(500);
/// A shared file system may stop answering.
const LOOKUP_LIMIT: Duration = Duration::from_secs(10);

/// The program must call [`crate::run_worker`] when it is given the argument `volume-worker`.
#[derive(Clone)]
pub struct Volumes(pub PathBuf);

/// Dropping it stops the guest's access.
pub struct Serving {
    is_sealed: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl Serving {
    /// Refuses every later change.
    pub fn seal(&self) {
        self.is_sealed.store(true, Relaxed);
    }
}

impl Volumes {
    fn home(&self, id: &str) -> io::Result<Home> {
        let is_id = IdKind::Volume.matches(id);
        is_id.then(|| Home(self.0.join(id))).ok_or(ErrorKind::InvalidInput.into())
    }

    async fn existing(&self, id: &str) -> io::Result<Home> {
        let home = self.home(id)?;
        let named = |error: io::Error| io::Error::other(format!("{}: {error}", home.0.display()));
        let found = timeout(LOOKUP_LIMIT, tokio::fs::metadata(home.files())).await;
        found.unwrap_or_else(|late| Err(late.into())).map_err(named)?;
        Ok(home)
    }

    /// Makes an empty volume, durably. It may be repeated.
    pub fn create(&self, id: &str) -> io::Result<()> {
        let home = self.home(id)?;
        for (folder, mode) in [(home.0.clone(), 0o700), (home.files(), 0o755)] {
            match DirBuilder::new().mode(mode).create(folder) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => made?,
            }
        }
        chown(home.files(), Some(OWNER), Some(OWNER))?;
        [home.files(), home.0, self.0.clone()].iter().try_for_each(|it| File::open(it)?.sync_all())
    }

    /// It may be repeated.
    pub async fn remove(&self, id: &str) -> io::Result<()> {
        let home = self.home(id)?;
        if tokio::fs::try_exists(home.files()).await? {
            finish(&Job::Empty(home.clone())).await?;
            tokio::fs::remove_dir(home.files()).await?;
        }
        match tokio::fs::remove_dir_all(home.0).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                tokio::fs::metadata(&self.0).await.map(drop)
            }
            removed => removed,
        }
    }

    /// Copies every volume that it can. Returns why the others were not copied.
    pub async fn copy_to(&self, to: &Self) -> io::Result<Vec<String>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        DirBuilder::new().mode(0o700).create(&to.0)?;
        let mut failures = Vec::new();
        for entry in entries {
            let id = entry?.file_name().to_string_lossy().into_owned();
            if let Ok(from) = self.home(&id) {
                to.create(&id)?;
                let copied = finish(&Job::Copy { from, to: to.home(&id)? }).await;
                failures.extend(copied.err().map(|error| format!("volume {id}: {error}")));
            }
        }
        Ok(failures)
    }

    /// A connection that takes one of the agent's file requests, and the process that answers it.
    pub async fn connect(&self, access: Access) -> io::Result<(UnixStream, Child)> {
        let (ours, theirs) = socket_pair()?;
        let mut command = command(&Job::Request(self.existing(&access.id).await?, access))?;
        Ok((ours, warren_privsep::spawn(command.stdin(theirs), "volume")?))
    }

    /// Serves a guest on `listener`. `on_change` gets the index of a volume that is about to change.
    pub async fn serve(
        &self,
        listener: OwnedFd,
        volumes: Vec<Access>,
        on_change: impl Fn(usize) + Send + Sync + 'static,
    ) -> io::Result<Serving> {
        let mut exports = Vec::new();
        for access in volumes {
            exports.push((self.existing(&access.id).await?, access));
        }
        let (job, is_sealed) = (Job::Nfs(exports), Arc::new(AtomicBool::new(false)));
        let sealed = is_sealed.clone();
        let supervise = async move {
            loop {
                let Err(error) = run_server(&job, &listener, &sealed, &on_change).await;
                tracing::error!(%error, "a volume's server has died; its guest waits for the next");
                tokio::time::sleep(RESTART_DELAY).await;
            }
        };
        Ok(Serving { is_sealed, _task: AbortOnDropHandle::new(tokio::spawn(supervise)) })
    }
}

async fn run_server(
    job: &Job,
    listener: &OwnedFd,
    is_sealed: &AtomicBool,
    on_change: &(impl Fn(usize) + Sync),
) -> io::Result<std::convert::Infallible> {
    let (mut changes, theirs) = socket_pair()?;
    let _process = warren_privsep::spawn(
        command(job)?.stdin(listener.try_clone()?).stdout(theirs).kill_on_drop(true),
        "volume",
    )?;
    loop {
        let (volume, is_sealed) = (changes.read_u8().await?, is_sealed.load(Relaxed));
        if !is_sealed {
            on_change(volume.into());
        }
        changes.write_u8(is_sealed.into()).await?;
    }
}

fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

fn command(job: &Job) -> io::Result<Command> {
    Ok(warren_privsep::command(&["volume-worker", &serde_json::to_string(job)?]))
}

async fn finish(job: &Job) -> io::Result<()> {
    let ended = command(job)?.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    let said = String::from_utf8_lossy(&ended.stderr);
    match said.trim().trim_start_matches("warren: ") {
        _ if ended.status.success() => Ok(()),
        "" => Err(io::Error::other(format!("its worker ended with {}", ended.status))),
        said => Err(io::Error::other(said.to_owned())),
    }
}
