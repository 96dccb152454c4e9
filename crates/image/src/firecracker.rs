//! Finds Firecracker and its jailer, or installs the official release.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::programs::{find, is_executable};
use crate::staging::make_once;
use crate::{Progress, sha256_hex};

const VERSION: &str = "v1.16.1";
const SHA256: &str = "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6";
const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";

/// Several times the size of any release. The archive is held in memory until it is verified.
const MAX_ARCHIVE_BYTES: usize = 128 << 20;
/// A slow download may take as long as it needs; a silent one may not.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firecracker {
    pub binary: PathBuf,
    pub jailer: PathBuf,
}

/// Takes the `named` program, else the one on `PATH`, else an earlier install in `dir`.
///
/// Its jailer must be beside it or on `PATH`.
pub fn find_firecracker(dir: &Path, named: Option<&Path>) -> Result<Option<Firecracker>> {
    locate(dir, named, find)
}

/// Installs the pinned release in `dir`, unless it is there.
pub fn install_firecracker(dir: &Path, progress: Progress) -> Result<Firecracker> {
    let url = format!("{RELEASES}/{VERSION}/firecracker-{VERSION}-x86_64.tgz");
    install(dir, &url, SHA256, progress)
}

fn release_dir(dir: &Path) -> io::Result<PathBuf> {
    std::path::absolute(dir.join(format!("firecracker-{VERSION}")))
}

fn locate(
    dir: &Path,
    named: Option<&Path>,
    on_path: impl Fn(&str) -> Option<PathBuf>,
) -> Result<Option<Firecracker>> {
    let installed = release_dir(dir)?.join("firecracker");
    let binary = match named {
        Some(named) => std::path::absolute(named)?,
        None => match on_path("firecracker") {
            Some(binary) => binary,
            None if installed.exists() => installed,
            None => return Ok(None),
        },
    };
    ensure!(
        is_executable(&binary),
        "{} is not an executable file; give the path of the firecracker program",
        binary.display()
    );
    // In a release archive, both names end with the version.
    let suffix = binary.file_name().and_then(|name| name.to_str()?.strip_prefix("firecracker"));
    let jailer = [suffix.unwrap_or_default(), ""]
        .into_iter()
        .map(|suffix| binary.with_file_name(format!("jailer{suffix}")))
        .find(|jailer| is_executable(jailer))
        .or_else(|| on_path("jailer"))
        .with_context(|| {
            format!(
                "{} has no jailer; put the one from the same release beside it or on PATH",
                binary.display()
            )
        })?;
    Ok(Some(Firecracker { binary, jailer }))
}

fn install(dir: &Path, url: &str, sha256: &str, progress: Progress) -> Result<Firecracker> {
    let release = release_dir(dir)?;
    make_once(&release, |staging| {
        progress(&format!("Downloading Firecracker {VERSION}"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let archive = runtime.block_on(download(url))?;
        let actual = sha256_hex(&archive);
        ensure!(actual == sha256, "the download's SHA-256 is {actual}, but should be {sha256}");
        unpack(&archive, &staging.result())
    })
    .with_context(|| {
        format!(
            "cannot install Firecracker from {url}; try again, or put firecracker and jailer on PATH"
        )
    })?;
    Ok(Firecracker { binary: release.join("firecracker"), jailer: release.join("jailer") })
}

async fn download(url: &str) -> Result<Vec<u8>> {
    // This fails only if the process has chosen its provider already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange; the download is pinned")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client =
        reqwest::Client::builder().connect_timeout(SILENCE_LIMIT).read_timeout(SILENCE_LIMIT);
    let mut response = client.build()?.get(url).send().await?.error_for_status()?;
    let mut archive = Vec::new();
    while let Some(chunk) = response.chunk().await.context("the download was cut off")? {
        ensure!(
            archive.len() + chunk.len() <= MAX_ARCHIVE_BYTES,
            "the download is over {} MiB",
            MAX_ARCHIVE_BYTES >> 20
        );
        archive.extend_from_slice(&chunk);
    }
    Ok(archive)
}

fn member(program: &str) -> PathBuf {
    format!("release-{VERSION}-x86_64/{program}-{VERSION}-x86_64").into()
}

fn unpack(archive: &[u8], dir: &Path) -> Result<()> {
    fs::create_dir(dir)?;
    let mut wanted = vec!["firecracker", "jailer"];
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?;
        if let Some(index) = wanted.iter().position(|program| path.ends_with(member(program))) {
            let mut file = fs::File::create(dir.join(wanted.remove(index)))?;
            io::copy(&mut entry, &mut file)?;
            file.set_permissions(Permissions::from_mode(0o755))?;
        }
    }
    ensure!(wanted.is_empty(), "the archive holds no {}", wanted.join(" and no "));
    Ok(())
}

#[cfg(test)]
mod tests;
