//! The state of a build and of its stages, and the cache key of the next step.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;

use serde::Serialize;
use warren_model::{Code, Result};
use warren_protocol::archive::clean;

use super::backend::Backend;
use super::progress::Progress;
use super::{Network, Sandbox};
use crate::context::Context;
use crate::platform::HOST;
use crate::streams::{Sha256, invalid};
use crate::words::Variables;
use crate::{AddressRule, Config, Credentials, Recipe};

/// Changing it makes every cached step stale.
pub(super) const KEY_VERSION: u32 = 1;

/// For `ENV PATH=/opt/bin:$PATH`, where the base sets none.
pub(super) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) struct State {
    pub checkpoint: String,
    pub config: Config,
    /// The running VM, if any. Its disk matches `checkpoint`, and it has the build's network.
    pub sandbox: Option<Box<dyn Sandbox>>,
    pub force: bool,
    pub inherited: Inherited,
    pub has_own_cmd: bool,
}

/// State that a stage passes to the stages built on it, but that a template does not keep.
#[derive(Clone, Default)]
pub(super) struct Inherited {
    pub arguments: Variables,
    pub volumes: BTreeSet<String>,
    /// The stage's platform, or `None` for the host's.
    pub platform: Option<String>,
    pub has_own_healthcheck: bool,
}

impl Inherited {
    pub(super) fn require_host(&self) -> Result<()> {
        let Some(platform) = &self.platform else { return Ok(()) };
        Err(invalid(format!(
            "this host runs {HOST}, so a stage for {platform} can only be copied from; leave out \
             --platform, or cross-compile in a stage for $BUILDPLATFORM"
        )))
    }
}

impl State {
    pub(super) fn new(
        (checkpoint, config): (String, Config),
        inherited: Inherited,
        force: bool,
    ) -> Self {
        Self { checkpoint, config, sandbox: None, force, inherited, has_own_cmd: false }
    }

    pub(super) fn variables(&self) -> Variables {
        let mut variables = self.environment();
        variables.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        variables
    }

    pub(super) fn environment(&self) -> Variables {
        self.inherited.arguments.clone().into_iter().chain(self.config.env.clone()).collect()
    }

    pub(super) fn absolute(&self, path: &str) -> Result<String> {
        if path.is_empty() {
            return Err(invalid("the path is empty"));
        }
        let start = self.config.workdir.as_deref().filter(|_| !path.starts_with('/')).unwrap_or("");
        Ok(format!("/{}", String::from_utf8_lossy(&clean(format!("{start}/{path}").as_bytes()))))
    }

    /// A step's cache key. It includes the parent checkpoint's id, not the parent's key, so a step
    /// that runs again invalidates all later steps.
    pub(super) fn key(&self, step: impl Serialize) -> Result<String> {
        key((&self.checkpoint, step))
    }

    pub(super) async fn sandbox(&mut self, backend: &dyn Backend) -> Result<&mut Box<dyn Sandbox>> {
        let sandbox = match self.sandbox.take() {
            Some(sandbox) => sandbox,
            None => backend.launch(&self.checkpoint, Network::Allowed).await?,
        };
        Ok(self.sandbox.insert(sandbox))
    }
}

pub(super) fn key(inputs: impl Serialize) -> Result<String> {
    let json = serde_json::to_vec(&(KEY_VERSION, inputs));
    Ok(Sha256::of(&json.map_err(|error| Code::Internal.because(error))?))
}

pub struct Options {
    /// The directory for downloads and copies, which are anonymous temporary files.
    pub scratch: PathBuf,
    /// The size of the sandboxes' disk. No image, context or copy may expand past it.
    pub disk_bytes: u64,
    pub addresses: AddressRule,
    /// Logins, by registry.
    pub credentials: BTreeMap<String, Credentials>,
    /// What a secret mount holds in place of each secret that the gateway sends, by the mount's id.
    pub placeholders: BTreeMap<String, String>,
    /// Runs every step again. Images are still taken from the cache, by their digests.
    pub force: bool,
}

pub(super) struct Builder<'a> {
    pub recipe: &'a Recipe,
    pub backend: &'a dyn Backend,
    pub options: &'a Options,
    pub stages: BTreeMap<usize, Finished>,
    /// The stages that `progress` has counted.
    pub planned: BTreeSet<usize>,
    pub progress: Progress,
    /// The most recently opened context, with its upload's id.
    pub context: Option<(String, Context)>,
    pub cache_mounts: BTreeMap<String, CacheMount>,
}

pub(super) struct Finished {
    pub checkpoint: String,
    pub config: Config,
    pub inherited: Inherited,
}

pub(super) struct CacheMount {
    pub archive: File,
    pub bytes: u64,
    pub is_saved: bool,
}
