//! The HTTP API calls that the benchmark makes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};
use warren_client::{Client, Endpoint, parse_url};
use warren_model::NodeInfo;

/// The first command of every sandbox, floor and container.
pub(crate) const TRUE: &str = "/bin/true";

/// Timeout for each call. Only a hang takes this long, even under nested emulation.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) struct Api(pub Client);

async fn unless_stuck<T>(path: &[&str], call: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(TIMEOUT, call).await.context("it is stuck").flatten();
    outcome.with_context(|| path.join("/"))
}

impl Api {
    pub(crate) fn new(url: &str, key: &str) -> Result<Self> {
        Ok(Self(Client::new(Endpoint::remote(parse_url(url)?, key)?)))
    }

    pub(crate) async fn get(&self, path: &[&str]) -> Result<Value> {
        unless_stuck(path, self.0.get(path)).await
    }

    async fn post(&self, path: &[&str], body: Value) -> Result<Value> {
        unless_stuck(path, self.0.post(path, &body).await?.read()).await
    }

    /// Returns once the download has begun, and reads none of it.
    pub(crate) async fn open_archive(
        &self,
        sandbox: &str,
        checkpoint: &str,
        folder: &str,
    ) -> Result<reqwest::Response> {
        let request =
            self.0.request(Method::GET, &["sandboxes", sandbox, "files", "archive"]).await?;
        request.query(&[("path", folder), ("checkpoint", checkpoint)]).send().await
    }

    /// Returns the id of an operation, and does not wait for it.
    pub(crate) async fn begin(&self, path: &[&str], body: Value) -> Result<String> {
        id_of(&self.post(path, body).await?)
    }

    pub(crate) async fn in_new_project(&self, name: &str) -> Result<Self> {
        self.post(&["projects"], json!({"name": name})).await?;
        let created = self.post(&["keys"], json!({"project": name})).await?;
        let key = created["key"].as_str().context("a reply has no key")?;
        Self::new(self.0.endpoint().await?.url_and_key()?.0.as_str(), key)
    }

    /// Starts an operation, waits for it to end, and returns its result.
    async fn operate(&self, path: &[&str], body: Value) -> Result<Value> {
        let operation = unless_stuck(path, self.0.operate(self.0.post(path, &body).await?)).await?;
        Ok(serde_json::to_value(operation.result)?)
    }

    pub(crate) async fn node(&self) -> Result<NodeInfo> {
        Ok(serde_json::from_value(self.get(&["nodes"]).await?["items"][0].take())?)
    }

    /// The user that the base template's commands run as.
    pub(crate) async fn default_user(&self) -> Result<String> {
        Ok(serde_json::from_value(self.get(&["templates", "base"]).await?["user"].take())?)
    }

    /// Turns off idle pauses and automatic checkpoints, which would disturb a sample.
    pub(crate) async fn create_with(&self, mut options: Value) -> Result<String> {
        options["idle_timeout_s"] = 0.into();
        options["checkpoint_interval_s"] = 0.into();
        id_of(&self.operate(&["sandboxes"], options).await?)
    }

    pub(crate) async fn create(&self) -> Result<String> {
        self.create_with(json!({})).await
    }

    pub(crate) async fn create_and_run(&self) -> Result<String> {
        let sandbox = self.create().await?;
        self.run_true(&sandbox).await.map(|()| sandbox)
    }

    pub(crate) async fn run_true(&self, sandbox: &str) -> Result<()> {
        self.run(sandbox, &[TRUE]).await
    }

    pub(crate) async fn run(&self, sandbox: &str, argv: &[&str]) -> Result<()> {
        let result = self.post(&["sandboxes", sandbox, "exec"], json!({"cmd": argv})).await?;
        ensure!(result["exit_code"] == 0, "{argv:?} failed: {result}");
        Ok(())
    }

    pub(crate) async fn start_command(&self, sandbox: &str, argv: &[&str]) -> Result<()> {
        let path = ["sandboxes", sandbox, "commands"];
        self.post(&path, json!({"cmd": argv})).await.map(drop)
    }

    pub(crate) async fn start_as_root(&self, sandbox: &str, script: &str) -> Result<()> {
        let command = json!({"cmd": ["sh", "-c", script], "user": "root"});
        self.post(&["sandboxes", sandbox, "commands"], command).await.map(drop)
    }

    /// Runs one of a sandbox's operations, such as `resume`, to its end.
    pub(crate) async fn act(&self, sandbox: &str, action: &str, body: Value) -> Result<Value> {
        self.operate(&["sandboxes", sandbox, action], body).await
    }

    pub(crate) async fn checkpoint(&self, sandbox: &str) -> Result<String> {
        id_of(&self.act(sandbox, "checkpoints", json!({})).await?)
    }

    /// Returns the checkpoint that a resume will launch.
    pub(crate) async fn pause(&self, sandbox: &str) -> Result<String> {
        checkpoint_of(&self.act(sandbox, "pause", json!({})).await?)
    }

    pub(crate) async fn delete(&self, sandbox: &str) -> Result<()> {
        unless_stuck(&["sandboxes", sandbox], self.0.delete_sandbox(sandbox, true)).await.map(drop)
    }

    pub(crate) async fn delete_all(&self) -> Result<()> {
        loop {
            let page = ids_of(&self.get(&["sandboxes"]).await?["items"])?;
            if page.is_empty() {
                return Ok(());
            }
            for (id, deleted) in
                page.iter().zip(join_all(page.iter().map(|id| self.delete(id))).await)
            {
                // A failed create deletes its own sandbox, so only a survivor is an error.
                if self.get(&["sandboxes", id]).await.is_ok() {
                    deleted?;
                }
            }
        }
    }
}

fn id_of(object: &Value) -> Result<String> {
    Ok(object["id"].as_str().context("a reply has no id")?.into())
}

pub(crate) fn ids_of(list: &Value) -> Result<Vec<String>> {
    list.as_array().context("a reply has no list")?.iter().map(id_of).collect()
}

pub(crate) fn checkpoint_of(sandbox: &Value) -> Result<String> {
    Ok(sandbox["checkpoint_id"].as_str().context("the sandbox has no checkpoint")?.into())
}
