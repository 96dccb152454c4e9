//! The commands that are clients of the API.

pub(crate) mod access;
pub(crate) mod approvals;
pub(crate) mod bisect;
pub(crate) mod checkpoints;
pub(crate) mod console;
pub(crate) mod cp;
pub(crate) mod diff;
pub(crate) mod e2b;
pub(crate) mod env;
pub(crate) mod events;
pub(crate) mod exec;
pub(crate) mod export;
pub(crate) mod history;
pub(crate) mod jobs;
pub(crate) mod mcp;
pub(crate) mod network;
pub(crate) mod nodes;
pub(crate) mod options;
pub(crate) mod port;
mod presets;
pub(crate) mod run;
pub(crate) mod sandboxes;
pub(crate) mod secrets;
mod size;
pub(crate) mod ssh;
pub(crate) mod storage;
pub(crate) mod templates;
mod tree;
pub(crate) mod usage;
pub(crate) mod volumes;

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use reqwest::header::HeaderValue;
use serde::de::DeserializeOwned;
use warren_client::Client;
use warren_control::DataDir;

use crate::output::Format;

pub(crate) struct Context {
    pub data_dir: DataDir,
    pub format: Format,
    pub project: Option<HeaderValue>,
}

impl Context {
    /// This may set up and start a server, so validate the arguments before calling it.
    async fn connect(&self) -> Result<Client> {
        Ok(crate::connect::connect(&self.data_dir).await?.in_project(self.project.clone()))
    }
}

type Pair = (String, String);

/// Parses `KEY=VALUE`.
fn pair(text: &str) -> Result<Pair> {
    let (key, value) = text.split_once('=').context("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Parses `NAME=VALUE`, or `NAME` alone for its value in our environment, which `ps` does not show.
fn variable(text: &str) -> Result<Pair> {
    pair(text).or_else(|_| {
        Ok((
            text.to_owned(),
            std::env::var(text).ok().context("it is not set here; write NAME=VALUE")?,
        ))
    })
}

/// Parses one of the API's words, such as `paused`.
fn api_word<T: DeserializeOwned>(text: &str) -> Result<T> {
    Ok(serde_json::from_value(text.into())?)
}

/// `None` if there are no pairs, which leaves what a sandbox inherits as it is.
fn map(pairs: &[Pair]) -> Option<BTreeMap<String, String>> {
    (!pairs.is_empty()).then(|| pairs.iter().cloned().collect())
}

fn metadata_filter(pairs: &[Pair]) -> Vec<Pair> {
    pairs.iter().map(|(key, value)| (format!("metadata.{key}"), value.clone())).collect()
}
