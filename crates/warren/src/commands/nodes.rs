//! `warren node`: the machines that sandboxes run on.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use reqwest::Method;
use warren_client::Client;
use warren_model::{NodeInfo, NodeState, word};

use super::Context;
use crate::output;
use crate::progress::Progress;

const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub(crate) enum NodeCommand {
    /// List nodes; needs an admin key
    Ls,
    /// Move a node's sandboxes to others, with their memory, and place no more there
    #[command(
        after_help = "A sandbox for which no other node has room runs on, and is waited for."
    )]
    Drain {
        name: String,
        /// Return at once
        #[arg(long)]
        no_wait: bool,
    },
    /// Let a drained node take sandboxes again
    Undrain { name: String },
}

impl NodeCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let set = async |method, name: &str| -> Result<NodeInfo> {
            client.request(method, &["nodes", name, "drain"]).await?.read().await
        };
        let nodes = match self {
            Self::Ls => client.list(&["nodes"], &[]).await?,
            Self::Undrain { name } => vec![set(Method::DELETE, &name).await?],
            Self::Drain { name, no_wait } => {
                let node = set(Method::PUT, &name).await?;
                vec![if no_wait { node } else { wait_until_drained(&client, node).await? }]
            }
        };
        let headings =
            ["NAME", "STATE", "VMM", "VERSION", "VMS", "MEMORY RESERVED", "REFLINKS", "CPU"];
        context.format.list(nodes, headings, |node: &NodeInfo| {
            [
                node.name.clone(),
                word(&node.state),
                word(&node.vmm),
                node.vmm_version.clone(),
                node.vms.to_string(),
                format!("{} of {} MiB", node.memory_reserved_mib, node.memory_capacity_mib),
                output::yes_or_no(node.reflinks),
                node.cpu.clone(),
            ]
        })
    }
}

async fn wait_until_drained(client: &Client, mut node: NodeInfo) -> Result<NodeInfo> {
    let (progress, mut shown) = (Progress::new(), None);
    loop {
        match node.state {
            NodeState::Drained => return Ok(node),
            NodeState::Ready => bail!("somebody has undrained {}", node.name),
            NodeState::Lost => {
                bail!("{} is lost; its sandboxes come back from their checkpoints", node.name)
            }
            NodeState::Draining => {}
        }
        if shown.replace(node.memory_reserved_mib) != Some(node.memory_reserved_mib) {
            progress.step(&match node.memory_reserved_mib {
                0 => "Replicating its last checkpoints".into(),
                mib => format!("Moving {mib} MiB of sandboxes, as other nodes have room for them"),
            });
        }
        tokio::time::sleep(POLL).await;
        let nodes: Vec<NodeInfo> = client.list(&["nodes"], &[]).await?;
        node = nodes.into_iter().find(|it| it.name == node.name).context("the node is gone")?;
    }
}
