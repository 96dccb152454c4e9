//! The documents that describe an image, in the fields that OCI's and Docker's formats share.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use warren_model::Result;

use crate::Config;
use crate::streams::invalid;

/// What registries accept for a manifest.
pub(super) const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
pub(super) const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const PLATFORM: &str = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };

#[derive(Deserialize)]
#[serde(untagged, expecting = "an image's manifest or index, of schema version 2")]
pub(super) enum Manifest {
    Index { manifests: Vec<Descriptor> },
    Image { config: Descriptor, layers: Vec<Descriptor> },
}

#[derive(Deserialize)]
pub(super) struct Descriptor {
    pub digest: String,
    pub size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub(super) struct RootFs {
    pub diff_ids: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    shell: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

impl Platform {
    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

impl Configuration {
    pub(super) fn has_triggers(&self) -> bool {
        self.config.iter().flat_map(|config| &config.on_build).any(|steps| !steps.is_empty())
    }

    pub(super) fn into_config(self) -> Result<Config> {
        if self.platform.name() != PLATFORM {
            return Err(wrong_platform(&self.platform.name()));
        }
        let (settings, default) = (self.config.unwrap_or_default(), Config::default());
        let pairs = settings.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        Ok(Config {
            env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            user: settings.user.filter(|user| !user.is_empty()).unwrap_or(default.user),
            workdir: (settings.working_dir.filter(|path| !path.is_empty()))
                .map(|path| format!("/{}", path.trim_start_matches('/'))),
            shell: settings.shell.filter(|shell| !shell.is_empty()).unwrap_or(default.shell),
            entrypoint: settings.entrypoint.unwrap_or_default(),
            cmd: settings.cmd.unwrap_or_default(),
        })
    }
}

/// The index's entry for this host, in the variant that asks least of the CPU.
pub(super) fn choose(manifests: Vec<Descriptor>) -> Result<Descriptor> {
    let (ours, rest): (Vec<_>, Vec<_>) = manifests
        .into_iter()
        .partition(|entry| entry.platform.as_ref().is_some_and(|it| it.name() == PLATFORM));
    if let Some(entry) = ours.into_iter().min_by_key(|it| it.platform.as_ref()?.variant.clone()) {
        return Ok(entry);
    }
    let others: BTreeSet<_> =
        rest.iter().filter_map(|it| Some(it.platform.as_ref()?.name())).collect();
    let mut unlabelled = rest.into_iter().filter(|entry| entry.platform.is_none());
    match unlabelled.next() {
        Some(first) if unlabelled.all(|entry| entry.digest == first.digest) => Ok(first),
        Some(_) => Err(several_images()),
        None if others.is_empty() => Err(invalid("its index lists no image")),
        None => Err(wrong_platform(&Vec::from_iter(others).join(", "))),
    }
}

pub(super) fn several_images() -> warren_model::Error {
    invalid("it holds several images; save only one")
}

fn wrong_platform(found: &str) -> warren_model::Error {
    invalid(format!("wrong architecture: it is for {found}, and this host runs {PLATFORM}"))
}

pub(super) fn parse<T: DeserializeOwned>(subject: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| invalid(format!("{subject} is not valid: {error}")))
}

/// The digits of a digest, which are safe in a path or URL.
pub(super) fn digits(digest: &str) -> Result<&str> {
    let is_hex = |text: &&str| {
        text.len() == 64 && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    (digest.strip_prefix("sha256:").filter(is_hex))
        .ok_or_else(|| invalid(format!("{digest:?} is not a sha256 digest")))
}

pub(super) fn verify(subject: &str, expected: &str, found: &str) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    Err(invalid(format!("{subject} has the wrong digest: {found} in place of {expected}")))
}
