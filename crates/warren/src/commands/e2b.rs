//! `warren e2b`: pointing E2B's SDKs at this server.

use anyhow::{Context as _, Result};

use super::Context;
use crate::output::print;

#[derive(clap::Subcommand)]
pub(crate) enum E2bCommand {
    /// Print the variables that the SDKs need, with your API key
    #[command(after_help = "Example:\n  eval \"$(warren e2b env)\"")]
    Env {
        /// Reach each sandbox by its own host name, for a server with TLS and --domain
        #[arg(long)]
        wildcard: bool,
    },
}

impl E2bCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Self::Env { wildcard } = self;
        let endpoint = context.connect().await?.endpoint().await?;
        let (base, key) = endpoint.url_and_key()?;
        let url = base.as_str().trim_end_matches('/');
        let host = base.host_str().context("the server's URL has no host")?;
        // Without any of these, some call would go to E2B's own cloud.
        let variables = [
            ("E2B_API_KEY", key),
            ("E2B_API_URL", url),
            ("E2B_SANDBOX_URL", if wildcard { "" } else { url }),
            ("E2B_VOLUME_API_URL", url),
            ("E2B_DOMAIN", host),
        ];
        let lines = variables.map(|(name, value)| match value {
            "" => format!("unset {name}"),
            _ => format!("export {name}={}", warren_recipe::literal(value)),
        });
        print(&lines.join("\n"))
    }
}
