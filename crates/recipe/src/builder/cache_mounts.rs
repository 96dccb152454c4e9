//! What cache mounts hold between steps, and between builds.
//!
//! During a build each is an archive on the host, which is copied into a step's sandbox and out
//! again. When the build ends, each that was written to becomes a checkpoint of its own in the
//! cache of steps, and so has that cache's limits. No template is built on such a checkpoint.

use std::fs::File;

use warren_model::{Code, Result};
use warren_protocol::MOUNT_STAGING;

use super::mounts::stage;
use super::payload::Payload;
use super::state::{Builder, CacheMount, State};
use super::{Event, Network, Sandbox};
use crate::streams::about;

/// The limit for one build. Together, its cache mounts may be as large as its disk.
const MAX_CACHE_MOUNTS: usize = 64;

impl Builder<'_> {
    /// A cache mount's contents, or `None` if it is new. `name` is its cache key and staged name.
    pub(super) async fn cache_mount(
        &mut self,
        state: &mut State,
        name: &str,
    ) -> Result<Option<Payload>> {
        if !self.cache_mounts.contains_key(name)
            && !self.options.force
            && let Some(checkpoint) = self.backend.cached(name).await?
        {
            state.sandbox = None;
            let mut sandbox = self.backend.launch(&checkpoint, Network::None).await?;
            self.keep_cache(&mut *sandbox, name, true).await?;
        }
        match self.cache_mounts.get(name) {
            Some(cache) => self.payload(name, &cache.archive).await.map(Some),
            None => Ok(None),
        }
    }

    pub(super) async fn keep_caches(
        &mut self,
        sandbox: &mut dyn Sandbox,
        names: Vec<String>,
    ) -> Result<()> {
        for name in names {
            self.keep_cache(sandbox, &name, false).await?;
        }
        Ok(())
    }

    /// Checkpoints the cache mounts that changed. A failure is only a warning.
    pub(super) async fn save_cache_mounts(&self) {
        for (name, cache) in self.cache_mounts.iter().filter(|(_, cache)| !cache.is_saved) {
            let saving = async {
                let empty = self.backend.empty_disk().await?;
                let mut sandbox = self.backend.launch(&empty, Network::None).await?;
                stage(&mut *sandbox, self.payload(name, &cache.archive).await?).await?;
                sandbox.capture(name).await
            };
            if let Err(error) = saving.await {
                self.backend.report(Event::Warning(&format!("a cache mount is not kept: {error}")));
            }
        }
    }

    async fn keep_cache(
        &mut self,
        sandbox: &mut dyn Sandbox,
        name: &str,
        is_saved: bool,
    ) -> Result<()> {
        self.cache_mounts.remove(name);
        let used: u64 = self.cache_mounts.values().map(|cache| cache.bytes).sum();
        let is_full = self.cache_mounts.len() >= MAX_CACHE_MOUNTS;
        let room = if is_full { 0 } else { self.options.disk_bytes - used };
        let mut left = room;
        let exporting = async {
            let archive = self.export(sandbox, &staged(name), &mut left).await?;
            // Index it now, so that a cache with too many files is dropped and fails no later step.
            self.payload(name, &archive).await.map(|_| archive)
        };
        match exporting.await {
            Ok(archive) => {
                let cache = CacheMount { archive, bytes: room - left, is_saved };
                self.cache_mounts.insert(name.into(), cache);
            }
            Err(error) if error.code == Code::TooLarge => self.backend.report(Event::Warning(
                "a cache mount is not kept: the build's are too many, or larger than its disk",
            )),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn payload(&self, name: &str, archive: &File) -> Result<Payload> {
        let files = self.open(archive.try_clone().map_err(about("a cache mount"))?).await?;
        files.named(&staged(name), name.as_bytes()).map(Payload::of)
    }
}

fn staged(name: &str) -> String {
    format!("{MOUNT_STAGING}/{name}")
}
