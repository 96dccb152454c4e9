//! The official releases that Warren downloads.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Firecracker;
use crate::staging::make_once;
use crate::{Progress, sha256_hex};

const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";

/// Several times the size of any release. The archive is held in memory until it is verified.
const MAX_ARCHIVE_BYTES: usize = 128 << 20;
/// A download may take any time, but fails if it receives nothing for this long.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// `deploy/Dockerfile` pins the same releases.
#[derive(Clone, Copy, Debug)]
pub struct Release<'a> {
    pub version: &'a str,
    /// The digest of the release's x86-64 archive.
    pub(super) sha256: &'a str,
}

impl Release<'_> {
    /// The release that boots new guests.
    pub const CURRENT: Release<'static> = Release {
        version: "1.17.0",
        sha256: "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
    };

    /// The last release to read snapshot version 10, in which Warren 0.1 saved memory.
    pub const FOR_SNAPSHOT_10: Release<'static> = Release {
        version: "1.16.1",
        sha256: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
    };

    /// Downloads this release into `dir`, unless it is there already.
    pub fn install(self, dir: &Path, progress: Progress) -> Result<Firecracker> {
        let version = self.version;
        let url = format!("{RELEASES}/v{version}/firecracker-v{version}-x86_64.tgz");
        self.install_from(&url, dir, progress)
    }

    /// Finds this release in `dir`, if it was installed earlier.
    pub fn installed(self, dir: &Path) -> Option<Firecracker> {
        Firecracker::in_folder(&dir.join(self.folder())).ok()
    }

    fn folder(self) -> String {
        format!("{}v{}", Firecracker::FOLDER_PREFIX, self.version)
    }

    pub(super) fn install_from(
        self,
        url: &str,
        dir: &Path,
        progress: Progress,
    ) -> Result<Firecracker> {
        let (Self { version, sha256 }, folder) = (self, dir.join(self.folder()));
        make_once(&folder, |staging| {
            progress(&format!("Downloading Firecracker {version}"));
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let archive = runtime.block_on(download(url))?;
            let actual = sha256_hex(&archive);
            ensure!(actual == sha256, "the download's SHA-256 is {actual}, but should be {sha256}");
            unpack(&archive, version, &staging.result())
        })
        .with_context(|| {
            format!(
                "cannot install Firecracker from {url}; try again, or put that release's programs \
                 in {}, named firecracker and jailer",
                folder.display()
            )
        })?;
        Firecracker::in_folder(&folder)
    }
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

fn unpack(archive: &[u8], version: &str, dir: &Path) -> Result<()> {
    let member = |program| format!("release-v{version}-x86_64/{program}-v{version}-x86_64");
    fs::create_dir(dir)?;
    let mut wanted = vec!["firecracker", "jailer"];
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?;
        if let Some(index) = wanted.iter().position(|program| path.ends_with(member(*program))) {
            let mut file = fs::File::create(dir.join(wanted.remove(index)))?;
            io::copy(&mut entry, &mut file)?;
            file.set_permissions(Permissions::from_mode(0o755))?;
        }
    }
    ensure!(wanted.is_empty(), "the archive holds no {}", wanted.join(" and no "));
    Ok(())
}
