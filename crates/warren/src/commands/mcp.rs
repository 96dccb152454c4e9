//! `warren mcp`: the tools of [`warren_mcp`], over this program's client.

use std::sync::Arc;

use anyhow::Result;
use warren_mcp::{Prepare, Scope};
use warren_model::CreateSandbox;

use super::Context;
use super::network::Access;
use super::size::Size;
use super::templates::build_on_first_use;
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
        let (mirrors, preparer) = (Arc::new(mirrors), client.clone());
        let prepare: Prepare = Arc::new(move |sandbox| {
            let (mirrors, client) = (mirrors.clone(), preparer.clone());
            Box::pin(async move { mirrors.apply(&client, &sandbox).await })
        });
        signals.interrupt(warren_mcp::serve_stdio(client, prepare, scope)).await
    }
}
