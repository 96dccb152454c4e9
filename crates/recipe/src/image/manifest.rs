//! The documents that describe an image, in the fields that OCI's and Docker's formats share.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use warren_model::Result;

use crate::config::HealthcheckOptions;
use crate::streams::invalid;
use crate::{Command, Config, Healthcheck, platform};

/// What registries accept for a manifest.
pub(super) const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
pub(super) const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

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
    healthcheck: Option<Health>,
}

/// Times are in nanoseconds.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Health {
    test: Option<Vec<String>>,
    interval: Option<i64>,
    timeout: Option<i64>,
    start_period: Option<i64>,
    retries: Option<i64>,
}

impl Health {
    fn into_check(self) -> Option<Healthcheck> {
        let command = match &self.test?[..] {
            [kind, argv @ ..] if kind == "CMD" && !argv.is_empty() => Command::Exec(argv.into()),
            [kind, text] if kind == "CMD-SHELL" => Command::Shell(text.clone()),
            _ => return None,
        };
        let time =
            |nanos: Option<i64>| Duration::from_nanos(nanos.unwrap_or(0).try_into().unwrap_or(0));
        let schedule = HealthcheckOptions {
            interval: time(self.interval),
            timeout: time(self.timeout),
            start_period: time(self.start_period),
            retries: self.retries.unwrap_or(0).try_into().unwrap_or(0),
        };
        Some(Healthcheck::new(command, schedule))
    }
}

impl Platform {
    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }

    /// Whether this matches `wanted`. Variants are compared only if both sides have one.
    fn fits(&self, wanted: &str) -> bool {
        let own = [Some(&self.os), Some(&self.architecture), self.variant.as_ref()];
        own.into_iter().flatten().zip(wanted.split('/')).all(|(own, wanted)| own == wanted)
    }
}

impl Configuration {
    pub(super) fn into_config(self, platform: &str) -> Result<Config> {
        if !self.platform.fits(platform) {
            return Err(wrong_platform(&self.platform.name(), platform));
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
            healthcheck: settings.healthcheck.and_then(Health::into_check),
            triggers: settings.on_build.unwrap_or_default(),
        })
    }
}

/// The index's entry for `platform`, in the variant that asks least of the CPU.
pub(super) fn choose(manifests: Vec<Descriptor>, platform: &str) -> Result<Descriptor> {
    let (ours, rest): (Vec<_>, Vec<_>) = manifests
        .into_iter()
        .partition(|entry| entry.platform.as_ref().is_some_and(|it| it.fits(platform)));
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
        None => Err(wrong_platform(&Vec::from_iter(others).join(", "), platform)),
    }
}

pub(super) fn several_images() -> warren_model::Error {
    invalid("it holds several images; save only one")
}

fn wrong_platform(found: &str, wanted: &str) -> warren_model::Error {
    let asker = if wanted == platform::HOST { "this host runs" } else { "--platform asks for" };
    invalid(format!("wrong architecture: it is for {found}, and {asker} {wanted}"))
}

pub(super) fn parse<T: DeserializeOwned>(subject: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| invalid(format!("{subject} is not valid: {error}")))
}

/// Validates a digest, and returns its hex digits, which are safe in a path or URL.
pub(crate) fn digits(digest: &str) -> Result<&str> {
    let is_hex = |text: &&str| {
        text.len() == 64 && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    (digest.strip_prefix("sha256:").filter(is_hex))
        .ok_or_else(|| invalid(format!("{digest:?} is not a sha256 digest")))
}

pub(crate) fn verify(subject: &str, expected: &str, found: &str) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    Err(invalid(format!("{subject} has the wrong digest: {found} in place of {expected}")))
}
