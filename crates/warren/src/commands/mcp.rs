//! `warren mcp`: the tools of [`warren_mcp`], over this program's client.

use anyhow::Result;
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use warren_mcp::{Api, Reply, Request, Scope};
use warren_model::{Code, CreateSandbox, Error};

use super::Context;
use super::network::Access;
use super::presets::Mirrors;
use super::sandboxes::Size;
use super::templates::build_on_first_use;
use crate::client::{Client, Refused, Unreached};
use crate::signals::Signals;

#[derive(clap::Args)]
pub(crate) struct Mcp {
    /// Start sandboxes from this template, or from an image [default: code-interpreter-v1]
    #[arg(long)]
    template: Option<String>,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    access: Access,
    /// The tools make, and use only, sandboxes with the metadata mcp=LABEL [default: default]
    #[arg(long)]
    label: Option<String>,
}

impl Mcp {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Self { template, size: Size { vcpus, memory_mib, disk_mib }, access, label } = self;
        let mut create =
            CreateSandbox { template, vcpus, memory_mib, disk_mib, ..CreateSandbox::default() };
        let mirrors = access.grant(&mut create)?;
        let scope = Scope::new(create.clone(), label)?;
        let client = context.connect().await?;
        let mut signals = Signals::catch()?;
        build_on_first_use(&client, &create, &mut signals).await?;
        signals.interrupt(warren_mcp::serve_stdio(OverClient { client, mirrors }, scope)).await
    }
}

struct OverClient {
    client: Client,
    mirrors: Mirrors,
}

#[async_trait]
impl Api for OverClient {
    async fn send(&self, request: Request<'_>) -> Result<Reply, Error> {
        let Request { method, path, query, header, body } = request;
        let request = self.client.request(method, path).await.map_err(as_api_error)?;
        let mut request = request.query(&query).body(body.into());
        if let Some((name, value)) = header {
            request = request.header(name, &value);
        }
        let response = request.send().await.map_err(as_api_error)?;
        let headers = response.headers().clone();
        let body = response.bytes_stream().map_err(|error| Code::Interrupted.because(error));
        Ok(Reply { headers, body: body.boxed() })
    }

    async fn prepare(&self, sandbox: &str) -> Result<(), Error> {
        self.mirrors.apply(&self.client, sandbox).await.map_err(as_api_error)
    }
}

fn as_api_error(error: anyhow::Error) -> Error {
    match error.downcast() {
        Ok(Refused(error)) => error,
        Err(error) if error.is::<Unreached>() => Code::Interrupted.because(error),
        Err(error) => Code::Internal.because(format!("{error:#}")),
    }
}
