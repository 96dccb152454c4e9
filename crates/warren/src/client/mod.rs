//! The HTTP API, from the client's side.
//!
//! A refusal is a [`Refused`] error, and a server that is not there is [`Unreached`].

mod endpoint;
mod events;

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use warren_control::DataDir;
use warren_model::{Code, Operation, Outcome, Page, Sandbox, limits};

pub(crate) use self::endpoint::{Endpoint, Refused, Request, Unreached, code_of, parse_url};
pub(crate) use self::events::EventReader;
use crate::local::{Grant, IfAbsent};

/// How long a command that is under way waits for its server to come back.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(500);
/// Of one request for an operation: less than proxies allow a silent connection.
const WAIT: &str = "wait=25";

#[derive(Clone)]
pub(crate) struct Client {
    endpoint: Arc<Mutex<Endpoint>>,
    /// Set if the server is the local one, which may come back at another address.
    local: Option<Local>,
}

#[derive(Clone)]
struct Local {
    data_dir: DataDir,
    /// In place of the key that comes with the server.
    key: Option<String>,
}

impl Local {
    async fn find(&self, if_absent: IfAbsent) -> Result<Endpoint> {
        let grant = Grant::obtain(&self.data_dir, if_absent).await?;
        Endpoint::local(&Grant { key: self.key.clone().unwrap_or(grant.key), ..grant })
    }
}

impl Client {
    pub(crate) async fn connect(data_dir: &DataDir) -> Result<Self> {
        let (endpoint, local) = match (variable("WARREN_URL")?, variable("WARREN_API_KEY")?) {
            (Some(url), Some(key)) => {
                (Endpoint::remote(parse_url(&url).context("WARREN_URL")?, &key)?, None)
            }
            (Some(_), None) => bail!(
                "WARREN_URL is set but WARREN_API_KEY is not; set it too, or unset WARREN_URL to use the local server"
            ),
            (None, key) => {
                let local = Local { data_dir: data_dir.clone(), key };
                (local.find(IfAbsent::Start).await?, Some(local))
            }
        };
        Ok(Self { endpoint: Arc::new(Mutex::new(endpoint)), local })
    }

    /// Where the server is now. A local one that has gone is never started again from here.
    pub(crate) async fn endpoint(&self) -> Result<Endpoint> {
        let known = self.endpoint.lock().clone();
        let Some(local) = self.local.as_ref().filter(|_| known.has_gone()) else {
            return Ok(known);
        };
        let found = local
            .find(IfAbsent::Fail)
            .await
            .map_err(|_| Unreached::NotSent("the local server has stopped".into()))?;
        *self.endpoint.lock() = found.clone();
        Ok(found)
    }

    /// `path` is what follows `/v1`, a segment at a time.
    pub(crate) async fn request(&self, method: Method, path: &[&str]) -> Result<Request> {
        self.endpoint().await?.request(method, path)
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.request(Method::GET, path).await?.read().await
    }

    pub(crate) async fn post(&self, path: &[&str], body: &impl Serialize) -> Result<Request> {
        Ok(self.request(Method::POST, path).await?.json(body))
    }

    pub(crate) async fn delete(&self, path: &[&str]) -> Result<()> {
        self.request(Method::DELETE, path).await?.send().await.map(drop)
    }

    /// Every page.
    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        path: &[&str],
        filter: &[(String, String)],
    ) -> Result<Vec<T>> {
        let (mut items, mut cursor) = (Vec::new(), None);
        loop {
            let request = self.request(Method::GET, path).await?.query(filter);
            let request =
                request.query(&[("limit", limits::PAGE_ITEMS.end())]).query(&[("cursor", cursor)]);
            let page: Page<T> = request.read().await?;
            items.extend(page.items);
            cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(items);
            }
        }
    }

    /// Asks for an operation, and sees it succeed.
    pub(crate) async fn operate(&self, request: Request) -> Result<Operation> {
        self.finish(request.header("prefer", WAIT).read().await?).await
    }

    pub(crate) async fn finish(&self, mut operation: Operation) -> Result<Operation> {
        while !operation.state.has_ended() {
            let path = ["operations", &operation.id];
            let poll = || async {
                self.request(Method::GET, &path).await?.header("prefer", WAIT).read().await
            };
            operation = patiently(poll).await?;
        }
        match operation.error {
            Some(problem) => Err(Refused(problem.into()).into()),
            None => Ok(operation),
        }
    }

    /// For the operations whose result is a sandbox.
    pub(crate) async fn change_sandbox(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<Sandbox> {
        match self.operate(self.post(path, body).await?).await?.result {
            Some(Outcome::Sandbox(sandbox)) => Ok(*sandbox),
            _ => bail!("the server's answer holds no sandbox"),
        }
    }

    pub(crate) async fn delete_sandbox(&self, sandbox: &str, purge: bool) -> Result<Operation> {
        self.operate(
            self.request(Method::DELETE, &["sandboxes", sandbox]).await?.query(&[("purge", purge)]),
        )
        .await
    }
}

/// Repeats a request while the server, or a part of its cluster, is stopping or away. Repeating it
/// must be harmless.
pub(crate) async fn patiently<T, F: Future<Output = Result<T>>>(
    request: impl FnMut() -> F,
) -> Result<T> {
    const AWAY: [Code; 3] = [Code::Interrupted, Code::NodeUnavailable, Code::StorageUnavailable];
    retry_while(request, |error| {
        error.is::<Unreached>() || code_of(error).is_some_and(|code| AWAY.contains(&code))
    })
    .await
}

/// Repeats a request only while it is certain that the server never saw it.
pub(crate) async fn at_most_once<T, F: Future<Output = Result<T>>>(
    request: impl FnMut() -> F,
) -> Result<T> {
    retry_while(request, |error| matches!(error.downcast_ref(), Some(Unreached::NotSent(_)))).await
}

async fn retry_while<T, F: Future<Output = Result<T>>>(
    mut request: impl FnMut() -> F,
    passing: fn(&anyhow::Error) -> bool,
) -> Result<T> {
    let mut first_failure = None;
    loop {
        match request().await {
            Err(error)
                if passing(&error)
                    && first_failure.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {}
            outcome => return outcome,
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// One that is empty counts as unset.
fn variable(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        Err(env::VarError::NotPresent) => Ok(None),
        Err(env::VarError::NotUnicode(_)) => bail!("{name} is not UTF-8"),
    }
}
