//! Choosing the server for a command: the one that `WARREN_URL` names, or else this machine's.

use std::env;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use parking_lot::Mutex;
use warren_client::{Client, Endpoint, Locator, Unreached, parse_url};
use warren_control::DataDir;

use crate::host::server_info::ServerInfo;
use crate::local::{Grant, IfAbsent};

pub(crate) async fn connect(data_dir: &DataDir) -> Result<Client> {
    match (variable("WARREN_URL")?, variable("WARREN_API_KEY")?) {
        (Some(url), Some(key)) => {
            Ok(Client::new(Endpoint::remote(parse_url(&url).context("WARREN_URL")?, &key)?))
        }
        (Some(_), None) => bail!(
            "WARREN_URL is set but WARREN_API_KEY is not; set it too, or unset WARREN_URL to use the local server"
        ),
        (None, key) => {
            let known = Mutex::new(find(data_dir, key.clone(), IfAbsent::Start).await?);
            Ok(Client::new(LocalServer { data_dir: data_dir.clone(), key, known }))
        }
    }
}

struct LocalServer {
    data_dir: DataDir,
    /// `WARREN_API_KEY`, which overrides the key that the local server grants.
    key: Option<String>,
    known: Mutex<(ServerInfo, Endpoint)>,
}

async fn find(
    data_dir: &DataDir,
    key: Option<String>,
    if_absent: IfAbsent,
) -> Result<(ServerInfo, Endpoint)> {
    let grant = Grant::obtain(data_dir, if_absent).await?;
    let grant = Grant { key: key.unwrap_or(grant.key), ..grant };
    grant.endpoint().map(|endpoint| (grant.server, endpoint))
}

#[async_trait]
impl Locator for LocalServer {
    /// Rechecks the server, since another process may take a dead one's port. Never restarts it.
    async fn endpoint(&self) -> Result<Endpoint> {
        let (server, endpoint) = self.known.lock().clone();
        if server.is_live() {
            return Ok(endpoint);
        }
        let stopped = |_| Unreached::NotSent("the local server has stopped".into());
        let found =
            find(&self.data_dir, self.key.clone(), IfAbsent::Fail).await.map_err(stopped)?;
        *self.known.lock() = found.clone();
        Ok(found.1)
    }
}

/// Reads an environment variable. An empty value counts as unset.
fn variable(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        Err(env::VarError::NotPresent) => Ok(None),
        Err(env::VarError::NotUnicode(_)) => bail!("{name} is not UTF-8"),
    }
}
