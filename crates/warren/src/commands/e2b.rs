//! `warren e2b`: pointing E2B's SDKs at this server.

use anyhow::{Context as _, Result};
use warren_control::E2B_BASE;

use super::Context;
use super::templates::is_template;
use crate::output::{note, print};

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
        let client = context.connect().await?;
        let endpoint = client.endpoint().await?;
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
        // The variables are of use also while the server is out of reach.
        if is_template(&client, E2B_BASE).await.is_ok_and(|is_built| !is_built) {
            note(format_args!(
                "sandboxes lack the Node and compiler of E2B's default template until you run: warren run --template {E2B_BASE} -- true"
            ));
        }
        print(&lines.join("\n"))
    }
}
