//! The HTTP API, as a client that keeps its connections uses it.

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use reqwest::{Client, Method};
use serde_json::{Value, json};
use warren_model::NodeInfo;

use crate::server::PATIENCE;

/// The first command of every sandbox, floor and container.
pub(crate) const TRUE: &str = "/bin/true";

pub(crate) struct Api {
    client: Client,
    url: String,
    key: String,
}

impl Api {
    pub(crate) fn new(url: String, key: String) -> Result<Self> {
        let client = Client::builder().no_proxy().tls_certs_only([]).timeout(PATIENCE).build()?;
        Ok(Self { client, url, key })
    }

    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let mut request = self.client.request(method.clone(), format!("{}{path}", self.url));
        request = request.bearer_auth(&self.key).header("prefer", "wait=60");
        if let Some(body) = body {
            request = request.json(&body);
        }
        let reply = request.send().await.with_context(|| format!("{method} {path}"))?;
        let (status, body) = (reply.status(), reply.json::<Value>().await?);
        ensure!(status.is_success(), "{method} {path}: {}", body["detail"]);
        Ok(body)
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, None).await
    }

    /// Returns once the reply has begun, and reads none of it.
    pub(crate) async fn open(&self, path: &str) -> Result<reqwest::Response> {
        let request = self.client.get(format!("{}{path}", self.url)).bearer_auth(&self.key);
        Ok(request.send().await?.error_for_status()?)
    }

    /// Returns the id of an operation, and does not wait for it.
    pub(crate) async fn begin(&self, path: &str, body: Value) -> Result<String> {
        let request = self.client.post(format!("{}{path}", self.url)).bearer_auth(&self.key);
        id_of(&request.json(&body).send().await?.error_for_status()?.json().await?)
    }

    pub(crate) async fn in_new_project(&self, name: &str) -> Result<Self> {
        self.call(Method::POST, "/v1/projects", Some(json!({"name": name}))).await?;
        let created = self.call(Method::POST, "/v1/keys", Some(json!({"project": name}))).await?;
        Self::new(self.url.clone(), created["key"].as_str().context("a reply has no key")?.into())
    }

    /// Sees an operation through, and returns its result.
    async fn operate(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let ending = async {
            let mut operation = self.call(method, path, body).await?;
            while operation["state"] != "succeeded" {
                ensure!(operation["state"] != "failed", "{path}: {}", operation["error"]["detail"]);
                operation = self.get(&format!("/v1/operations/{}", id_of(&operation)?)).await?;
            }
            Ok(operation["result"].take())
        };
        tokio::time::timeout(PATIENCE, ending).await.with_context(|| format!("{path} is stuck"))?
    }

    pub(crate) async fn node(&self) -> Result<NodeInfo> {
        Ok(serde_json::from_value(self.get("/v1/nodes").await?["items"][0].take())?)
    }

    /// Whom the base template's commands run as.
    pub(crate) async fn default_user(&self) -> Result<String> {
        Ok(serde_json::from_value(self.get("/v1/templates/base").await?["user"].take())?)
    }

    /// The sandbox neither pauses nor is saved by itself, which would disturb a sample.
    pub(crate) async fn create_with(&self, mut options: Value) -> Result<String> {
        options["idle_timeout_s"] = 0.into();
        options["checkpoint_interval_s"] = 0.into();
        id_of(&self.operate(Method::POST, "/v1/sandboxes", Some(options)).await?)
    }

    pub(crate) async fn create(&self) -> Result<String> {
        self.create_with(json!({})).await
    }

    pub(crate) async fn create_and_run(&self) -> Result<String> {
        let sandbox = self.create().await?;
        self.run_true(&sandbox).await.map(|()| sandbox)
    }

    pub(crate) async fn run_true(&self, sandbox: &str) -> Result<()> {
        let path = format!("/v1/sandboxes/{sandbox}/exec");
        let result = self.call(Method::POST, &path, Some(json!({"cmd": [TRUE]}))).await?;
        ensure!(result["exit_code"] == 0, "{TRUE} failed: {result}");
        Ok(())
    }

    pub(crate) async fn start_command(&self, sandbox: &str, argv: &[&str]) -> Result<()> {
        let path = format!("/v1/sandboxes/{sandbox}/commands");
        self.call(Method::POST, &path, Some(json!({"cmd": argv}))).await.map(drop)
    }

    pub(crate) async fn start_as_root(&self, sandbox: &str, script: &str) -> Result<()> {
        let command = json!({"cmd": ["sh", "-c", script], "user": "root"});
        self.call(Method::POST, &format!("/v1/sandboxes/{sandbox}/commands"), Some(command))
            .await
            .map(drop)
    }

    /// One of a sandbox's operations, such as `resume`.
    pub(crate) async fn act(&self, sandbox: &str, action: &str, body: Value) -> Result<Value> {
        self.operate(Method::POST, &format!("/v1/sandboxes/{sandbox}/{action}"), Some(body)).await
    }

    pub(crate) async fn checkpoint(&self, sandbox: &str) -> Result<String> {
        id_of(&self.act(sandbox, "checkpoints", json!({})).await?)
    }

    /// Returns the checkpoint that a resume will launch.
    pub(crate) async fn pause(&self, sandbox: &str) -> Result<String> {
        checkpoint_of(&self.act(sandbox, "pause", json!({})).await?)
    }

    pub(crate) async fn delete(&self, sandbox: &str) -> Result<()> {
        let path = format!("/v1/sandboxes/{sandbox}?purge=true");
        self.operate(Method::DELETE, &path, None).await.map(drop)
    }

    pub(crate) async fn delete_all(&self) -> Result<()> {
        loop {
            let page = ids_of(&self.get("/v1/sandboxes").await?["items"])?;
            if page.is_empty() {
                return Ok(());
            }
            for (id, deleted) in
                page.iter().zip(join_all(page.iter().map(|id| self.delete(id))).await)
            {
                // A create that fails takes its sandbox with it.
                if self.get(&format!("/v1/sandboxes/{id}")).await.is_ok() {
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
