//! Calls that take several requests: whole lists, and operations to their end.

use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use reqwest::Method;
use reqwest::header::HeaderValue;
use serde::Serialize;
use serde::de::DeserializeOwned;
use warren_model::{Operation, Outcome, Page, Sandbox, limits};

use crate::{Endpoint, Refused, Request, patiently};

/// How long one poll of an operation waits: less than proxies' idle timeouts.
const WAIT: &str = "wait=25";

/// Says where the server is now. A local server may restart on another port.
#[async_trait]
pub trait Locator: Send + Sync + 'static {
    async fn endpoint(&self) -> Result<Endpoint>;
}

#[async_trait]
impl Locator for Endpoint {
    async fn endpoint(&self) -> Result<Endpoint> {
        Ok(self.clone())
    }
}

#[derive(Clone)]
pub struct Client {
    locator: Arc<dyn Locator>,
    project: Option<HeaderValue>,
}

impl Client {
    pub fn new(locator: impl Locator) -> Self {
        Self { locator: Arc::new(locator), project: None }
    }

    /// The same client, for an admin who acts in that project.
    pub fn in_project(&self, project: Option<HeaderValue>) -> Self {
        Self { project, ..self.clone() }
    }

    pub async fn endpoint(&self) -> Result<Endpoint> {
        Ok(self.locator.endpoint().await?.in_project(self.project.clone()))
    }

    /// `path` is what follows `/v1`, a segment at a time.
    pub async fn request(&self, method: Method, path: &[&str]) -> Result<Request> {
        self.endpoint().await?.request(method, path)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.request(Method::GET, path).await?.read().await
    }

    pub async fn post(&self, path: &[&str], body: &impl Serialize) -> Result<Request> {
        Ok(self.request(Method::POST, path).await?.json(body))
    }

    pub async fn delete(&self, path: &[&str]) -> Result<()> {
        self.request(Method::DELETE, path).await?.send().await.map(drop)
    }

    /// Fetches every page.
    pub async fn list<T: DeserializeOwned>(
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

    /// Starts an operation and waits for it. A failed operation is an error.
    pub async fn operate(&self, request: Request) -> Result<Operation> {
        self.finish(request.header("prefer", WAIT).read().await?).await
    }

    pub async fn finish(&self, mut operation: Operation) -> Result<Operation> {
        while !operation.state.has_ended() {
            let path = ["operations", operation.id.as_str()];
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
    pub async fn change_sandbox(&self, path: &[&str], body: &impl Serialize) -> Result<Sandbox> {
        match self.operate(self.post(path, body).await?).await?.result {
            Some(Outcome::Sandbox(sandbox)) => Ok(*sandbox),
            _ => bail!("the server's answer holds no sandbox"),
        }
    }

    pub async fn delete_sandbox(&self, sandbox: &str, purge: bool) -> Result<Operation> {
        self.operate(
            self.request(Method::DELETE, &["sandboxes", sandbox]).await?.query(&[("purge", purge)]),
        )
        .await
    }
}
