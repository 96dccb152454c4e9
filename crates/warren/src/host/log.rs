//! The server's log. It goes to stderr, which for a detached server is `server.log`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use warren_control::DataDir;

/// The size limit of `server.log`, and of its rotated copy, `server.log.1`.
const FILE_BYTES: u64 = 8 << 20;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Options {
    /// How log lines are written
    #[arg(long, env = "WARREN_LOG_FORMAT", default_value = "text")]
    log_format: Format,
    /// One of off, error, warn, info, debug and trace
    #[arg(long, env = "WARREN_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Options {
    pub(crate) fn start(&self, writer: impl Write + Send + 'static) {
        // A log that cannot be written, as on a full disk, must not stop the server.
        let builder = tracing_subscriber::fmt().log_internal_errors(false);
        let builder = builder.with_max_level(self.log_level).with_writer(Mutex::new(writer));
        // The MCP SDK logs several lines for each request, and they quote the client.
        let targets =
            Targets::new().with_default(self.log_level).with_target("rmcp", LevelFilter::OFF);
        match self.log_format {
            Format::Text => builder.finish().with(targets).init(),
            Format::Json => builder.json().flatten_event(true).finish().with(targets).init(),
        }
    }
}

/// Logging for every command but `serve`.
pub(crate) fn warnings_to_stderr() {
    let builder =
        tracing_subscriber::fmt().log_internal_errors(false).without_time().with_target(false);
    builder.with_max_level(LevelFilter::WARN).with_writer(io::stderr).init();
}

pub(crate) fn path(data_dir: &DataDir) -> PathBuf {
    data_dir.path().join("server.log")
}

/// A log file that is rotated when it is full, keeping one older file.
pub(crate) struct Bounded {
    path: PathBuf,
    file: File,
    limit: u64,
    /// Called with each newly opened file.
    opened: fn(&File) -> io::Result<()>,
}

impl Bounded {
    /// Takes over stderr too, so that a panic's message is kept.
    pub(crate) fn for_server(data_dir: &DataDir) -> Result<Self> {
        let path = path(data_dir);
        Self::open(&path, FILE_BYTES, |file| Ok(rustix::stdio::dup2_stderr(file)?))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn open(path: &Path, limit: u64, opened: fn(&File) -> io::Result<()>) -> io::Result<Self> {
        let file = File::options().create(true).append(true).mode(0o600).open(path)?;
        opened(&file)?;
        Ok(Self { path: path.to_owned(), file, limit, opened })
    }
}

impl Write for Bounded {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.file.metadata()?.len() + line.len() as u64 > self.limit {
            match fs::rename(&self.path, self.path.with_added_extension("1")) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => *self = Self::open(&self.path, self.limit, self.opened)?,
            }
        }
        self.file.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_log_keeps_its_newest_lines_in_two_files() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = Bounded::open(&folder.path().join("log"), 4, |_| Ok(())).unwrap();
        for number in 1..=7 {
            log.write_all(format!("{number}\n").as_bytes()).unwrap();
        }
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!([read("log.1"), read("log")], ["5\n6\n", "7\n"]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    }
}
