//! A build, as the API takes it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warren_model::{Policy, Result};

use crate::streams::invalid;
use crate::{Base, Credentials, Recipe, Scope, Stage, Start, parse_dockerfile};

/// Give exactly one of `image`, `dockerfile`, `stages` and `checkpoint`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildTemplate {
    /// `NAME` or `NAME:TAG`. It moves to the new version once the build has succeeded.
    pub name: String,
    /// An image in a registry.
    pub image: Option<String>,
    /// A Dockerfile's text.
    pub dockerfile: Option<String>,
    /// Values for the Dockerfile's `ARG`s.
    pub build_args: Option<BTreeMap<String, String>>,
    /// The Dockerfile's stage to stop after; the last by default.
    pub target: Option<String>,
    /// The last is the result. Others are built only if it needs them.
    pub stages: Option<Vec<Stage>>,
    /// Taken as it is, with its memory if it has any. No other field but `name` applies.
    pub checkpoint: Option<String>,
    /// The upload that holds the build context.
    pub context: Option<String>,
    pub start: Option<Start>,
    /// The size of the build's VM, and of sandboxes that ask for none.
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// What the steps and the start command may reach; nothing by default.
    pub network: Option<Policy>,
    /// Variables for the steps alone, such as a mirror's address. The cache ignores them.
    pub env: Option<BTreeMap<String, String>>,
    /// Logins, by registry. They are not stored.
    pub credentials: Option<BTreeMap<String, Credentials>>,
    /// Runs every step again. Images are still taken from the cache, by their digests.
    pub force: Option<bool>,
}

impl BuildTemplate {
    /// `None` for a checkpoint.
    pub fn recipe(&self) -> Result<Option<Recipe>> {
        if self.dockerfile.is_none() && (self.build_args.is_some() || self.target.is_some()) {
            return Err(invalid("`build_args` and `target` need a `dockerfile`"));
        }
        let of = |stages| Recipe {
            stages,
            scope: Scope::new(&BTreeMap::new(), None),
            ..Recipe::default()
        };
        let recipe = match (&self.image, &self.dockerfile, &self.stages, &self.checkpoint) {
            (Some(image), None, None, None) => {
                image.parse::<crate::Reference>()?;
                of(vec![Stage::only(Base::Image(image.clone()))])
            }
            (None, Some(text), None, None) => {
                let arguments = self.build_args.clone().unwrap_or_default();
                parse_dockerfile(text.as_bytes(), &arguments, self.target.as_deref())?
            }
            (None, None, Some(stages), None) if !stages.is_empty() => of(stages.clone()),
            (None, None, None, Some(_)) => {
                let sized = self.vcpus.or(self.memory_mib).or(self.disk_mib).is_some();
                if sized || self.start.is_some() {
                    return Err(invalid(
                        "a checkpoint is taken as it is; leave out `start` and the size",
                    ));
                }
                return Ok(None);
            }
            _ => {
                return Err(invalid(
                    "give exactly one of `image`, `dockerfile`, `stages` and `checkpoint`",
                ));
            }
        };
        Ok(Some(Recipe { context: self.context.clone(), start: self.start.clone(), ..recipe }))
    }
}
