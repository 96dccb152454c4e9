//! Image names, read as Docker reads them.

use std::str::FromStr;

use warren_model::{Error, Result};

use super::manifest::digits;
use crate::streams::invalid;

/// The registry of a name that gives none.
pub(super) const DEFAULT_REGISTRY: &str = "index.docker.io";
const MAX_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// A host, with an optional port.
    pub registry: String,
    pub repository: String,
    /// A tag or a digest.
    pub version: String,
}

/// One spelling for each registry, from a host or a key of Docker's config.
pub(crate) fn canonical(registry: &str) -> String {
    let address = registry.split_once("://").map_or(registry, |(_, address)| address);
    let host = address.split('/').next().unwrap_or_default().to_ascii_lowercase();
    if DEFAULT_REGISTRY.strip_prefix("index.") == Some(&host) {
        DEFAULT_REGISTRY.into()
    } else {
        host
    }
}

impl Reference {
    /// Whether `registry`, in any spelling, holds this image.
    pub(crate) fn is_in(&self, registry: &str) -> bool {
        canonical(registry) == self.registry
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, digest) =
            text.split_once('@').map_or((text, None), |(name, it)| (name, Some(it)));
        let (registry, path) = match name.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
            _ => (DEFAULT_REGISTRY, name),
        };
        let (repository, tag) = path.split_once(':').unwrap_or((path, "latest"));
        let is_word = |word: &str, extra: &str| {
            !word.is_empty()
                && !word.starts_with(['.', '-'])
                && word.chars().all(|it| it.is_ascii_alphanumeric() || extra.contains(it))
        };
        let is_valid = text.len() <= MAX_BYTES
            && is_word(registry, ".-:[]")
            && is_word(tag, "._-")
            && repository.split('/').all(|name| is_word(name, "._-"))
            && !repository.contains(char::is_uppercase);
        if !is_valid {
            return Err(invalid(format!(
                "{text:?} is not an image's name, such as python:3.12-slim"
            )));
        }
        digest.map(digits).transpose()?;
        let registry = canonical(registry);
        let library =
            if registry == DEFAULT_REGISTRY && !repository.contains('/') { "library/" } else { "" };
        Ok(Self {
            registry,
            repository: format!("{library}{repository}"),
            version: digest.unwrap_or(tag).into(),
        })
    }
}
