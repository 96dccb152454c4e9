//! The data directory: its layout, its format version, and the lock that makes a server its only
//! owner.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::FallocateFlags;
use warren_gateway::Authority;
use warren_model::random_bytes;

/// Format 1 differs only in its layers, which the store reads and then rewrites.
const FORMATS: [&str; 2] = ["1", FORMAT];
const FORMAT: &str = "2";
/// Entries that an otherwise empty directory may hold before the first start.
const HARMLESS: [&str; 4] = ["lock", "lost+found", "server.log", "start.lock"];
/// A server that was just killed may have a child between fork and exec, still holding the lock.
const LOCK_TRIES: u32 = 20;
const RESERVE_BYTES: u64 = 32 << 20;

/// What a data directory is for. Opened in the wrong role, its store would be garbage-collected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Control and a node in one process.
    Alone,
    Control,
    Node,
}

#[derive(Clone, Debug)]
pub struct DataDir(PathBuf);

impl DataDir {
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(path).context("the data directory's path is not usable")?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn admin_key(&self) -> PathBuf {
        self.0.join("admin.key")
    }

    pub(crate) fn installation_key(&self) -> PathBuf {
        self.0.join("installation.key")
    }

    pub(crate) fn secrets_key(&self) -> PathBuf {
        self.0.join("secrets.key")
    }

    pub(crate) fn authority(&self) -> PathBuf {
        self.0.join("authority.pem")
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.0.join("warren.db")
    }

    pub fn guest(&self) -> PathBuf {
        self.0.join("guest")
    }

    pub fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    fn format(&self) -> PathBuf {
        self.0.join("format")
    }

    /// Creates the directory if needed, and locks it until the file is dropped.
    pub fn lock(&self) -> Result<File> {
        self.try_lock()?
            .with_context(|| format!("another server is using {}; stop it first", self.0.display()))
    }

    /// `None` if another server holds the lock.
    pub fn try_lock(&self) -> Result<Option<File>> {
        let cannot = || format!("cannot use {} as the data directory", self.0.display());
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).with_context(cannot)?;
        let mut options = File::options();
        let lock = options
            .create(true)
            .append(true)
            .mode(0o600)
            .open(self.0.join("lock"))
            .with_context(cannot)?;
        for _ in 0..LOCK_TRIES {
            match lock.try_lock() {
                Ok(()) => return Ok(Some(lock)),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(25)),
                Err(TryLockError::Error(error)) => return Err(error).with_context(cannot),
            }
        }
        Ok(None)
    }

    /// Reserves some disk space in a file, and frees it when the disk is full. The server can then
    /// still start, and record the deletions that make room. Call it often.
    pub fn tend_reserve(&self) -> std::io::Result<()> {
        if !self.format().exists() {
            return Ok(());
        }
        let free_bytes = rustix::fs::statvfs(&self.0).map(|it| it.f_bavail * it.f_frsize)?;
        let mut options = File::options();
        let reserve = options.create(true).write(true).mode(0o600).open(self.0.join("reserve"))?;
        match reserve.metadata()?.len() {
            1.. if free_bytes < RESERVE_BYTES / 4 => reserve.set_len(0),
            0 if free_bytes > 8 * RESERVE_BYTES => {
                Ok(rustix::fs::fallocate(&reserve, FallocateFlags::empty(), 0, RESERVE_BYTES)?)
            }
            _ => Ok(()),
        }
    }

    /// Unmounts the store, if it is mounted. No server or VM may be using it.
    pub fn unmount(&self) -> Result<()> {
        Ok(warren_store::Filesystem::unmount(&self.store())?)
    }

    /// Accepts a directory of our format, or an empty one, which it marks.
    pub fn adopt(&self, role: Role) -> Result<()> {
        if !self.format().exists() {
            self.check_empty()?;
            self.mark_format(FORMAT)?;
        }
        let format = self.check_format()?;
        self.adopt_role(role)?;
        // Before any layer of format 2 is written, which Warren 0.1 would take for a damaged one.
        if format != FORMAT {
            self.mark_format(FORMAT)?;
        }
        Ok(())
    }

    fn adopt_role(&self, role: Role) -> Result<()> {
        let path = self.0.display();
        match self.role()? {
            found if found == role => Ok(()),
            Role::Alone if !self.database().exists() => self.mark_role(role),
            Role::Alone => bail!(
                "{path} is that of a single machine; name another directory, or bring it into the cluster with `warren import`"
            ),
            Role::Control => {
                bail!("{path} is a control replica's; use it with `warren serve --role control`")
            }
            Role::Node => bail!("{path} is a node's; use it with `warren serve --role node`"),
        }
    }

    pub fn role(&self) -> Result<Role> {
        match fs::read_to_string(self.0.join("role")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Role::Alone),
            text => Ok(if text?.trim() == "control" { Role::Control } else { Role::Node }),
        }
    }

    pub(crate) fn mark_role(&self, role: Role) -> Result<()> {
        write_private(
            &self.0.join("role"),
            if role == Role::Control { "control\n" } else { "node\n" },
        )
    }

    /// The secret that identifies this node to control across restarts. Created on first use.
    pub fn node_pass(&self) -> Result<String> {
        read_or_make(&self.0.join("node.key"), || hex::encode(random_bytes::<32>()))
    }

    /// Pins a node to the first cluster that it joins, identified by its CA certificate.
    pub fn belong_to(&self, authority: &Authority) -> Result<()> {
        let certificate = authority.certificate_pem().trim();
        ensure!(
            read_or_make(&self.0.join("cluster.pem"), || certificate.into())? == certificate,
            "{} holds the checkpoints of another cluster; name a new directory",
            self.0.display()
        );
        Ok(())
    }

    pub(crate) fn check_format(&self) -> Result<&'static str> {
        let path = self.0.display();
        let format = fs::read_to_string(self.format()).with_context(|| {
            format!("{path} holds no data of Warren's, or only part of a backup")
        })?;
        FORMATS.into_iter().find(|known| *known == format.trim()).with_context(|| {
            format!(
                "{path} has format {:?}, and this version of Warren reads up to format {FORMAT}; upgrade Warren",
                format.trim()
            )
        })
    }

    pub(crate) fn check_empty(&self) -> Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let name = entry?.file_name();
            if !HARMLESS.iter().any(|harmless| name == *harmless) {
                bail!(
                    "{} is not empty (it holds {name:?}); name an empty or new directory",
                    self.0.display()
                );
            }
        }
        Ok(())
    }

    pub(crate) fn mark_format(&self, format: &str) -> Result<()> {
        write_private(&self.format(), &format!("{format}\n"))
    }
}

/// Reads a secret, making it first if there is none.
pub(crate) fn read_or_make(path: &Path, make: impl FnOnce() -> String) -> Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let secret = make();
            write_private(path, &format!("{secret}\n"))?;
            Ok(secret)
        }
        text => {
            Ok(text.with_context(|| format!("cannot read {}", path.display()))?.trim().to_owned())
        }
    }
}

/// Writes durably and atomically, with mode 0600.
pub(crate) fn write_private(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let directory = path.parent().unwrap_or(path);
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(directory)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
