//! The tool that gives a server in a sandbox a URL.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use warren_model::{ExposePort, Port, Result, Sandbox};

use super::{Effect, Sandboxes, Tool};
use crate::answer::Answer;
use crate::api::Request;

/// Get a URL for a web server that runs in a sandbox. Give the user `link`, which signs their browser
/// in. Other clients use `url`, with `token` in the header Warren-Port-Token. The port is private.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Expose {
    /// A sandbox's id or name.
    sandbox: String,
    /// The port that the server listens on, on any of the sandbox's addresses.
    port: u16,
}

impl Tool for Expose {
    const NAME: &'static str = "expose_port";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let path = ["sandboxes", &id, "ports"];
        // Exposing it again would make private a port that the operator has made public.
        let exposed: Vec<Port> = sandboxes.api.list(&path).await?;
        let Port { url, token, link, .. } =
            match exposed.into_iter().find(|it| it.port == self.port && it.port > 0) {
                Some(port) => port,
                None => {
                    let expose = ExposePort { port: self.port, public: None, host_header: None };
                    sandboxes.api.read(Request::post(&path, &expose)?).await?
                }
            };
        Ok(Answer::of(json!({"url": url, "token": token, "link": link}).to_string()))
    }
}
