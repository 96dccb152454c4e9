//! The flags for a sandbox's options, and `warren set`, which changes them.

use anyhow::{Result, ensure};
use reqwest::Method;
use warren_model::{OnCrash, OnTimeout, Options, Sandbox};

use super::{Context, Pair, api_word, map, pair, variable};

#[derive(clap::Args)]
pub(super) struct OptionFlags {
    /// A name, which works wherever the id does
    #[arg(long)]
    pub name: Option<String>,
    /// Set a variable for every command; a NAME alone passes on the value that it has here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<Pair>,
    /// A label to filter by
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub metadata: Vec<Pair>,
    /// Limit running time, counted again from each resume [default for a new sandbox: 0, no limit]
    #[arg(long, value_name = "SECONDS")]
    pub timeout: Option<u32>,
    /// What --timeout does: pause, pause_without_memory or delete [default for a new sandbox: pause]
    #[arg(long, value_name = "ACTION", value_parser = api_word::<OnTimeout>)]
    pub on_timeout: Option<OnTimeout>,
    /// Pause after this long with no request, command or busy process; 0 for never [default for a new sandbox: 900]
    #[arg(long, value_name = "SECONDS")]
    pub idle_timeout: Option<u32>,
    /// Stay paused until `warren resume`, whatever requests come
    #[arg(long)]
    pub no_auto_resume: bool,
    /// Delete the sandbox once it has been paused for this long [default for a new sandbox: 0, never]
    #[arg(long, value_name = "SECONDS")]
    pub paused_retention: Option<u32>,
    /// Time between automatic checkpoints; 0 for none [default for a new sandbox: 60]
    #[arg(long, value_name = "SECONDS")]
    pub checkpoint_interval: Option<u32>,
    /// After a crash: reboot keeps the files, and rewind goes back to the newest checkpoint
    /// [default for a new sandbox: reboot]
    #[arg(long, value_name = "ACTION", value_parser = api_word::<OnCrash>)]
    pub on_crash: Option<OnCrash>,
    /// Limit the disk's reads and writes together [default for a new sandbox: 0, no limit]
    #[arg(long, value_name = "N")]
    pub disk_mib_per_s: Option<u32>,
    /// Limit what goes through the gateway, both ways together [default for a new sandbox: 0, no limit]
    #[arg(long, value_name = "N")]
    pub network_mib_per_s: Option<u32>,
    /// Take no checkpoints for steps. They are still listed, but cannot be undone
    #[arg(long)]
    pub no_undo: bool,
}

/// Copies [`OptionFlags`] into a request. A macro, since the requests repeat these fields.
macro_rules! with_option_flags {
    ($settings:expr, $request:ident { $($rest:tt)* }) => {
        $request {
            name: $settings.name,
            env: map(&$settings.env).map(warren_model::setting),
            metadata: map(&$settings.metadata),
            timeout_s: $settings.timeout,
            on_timeout: $settings.on_timeout,
            idle_timeout_s: $settings.idle_timeout,
            auto_resume: $settings.no_auto_resume.then_some(false),
            paused_retention_s: $settings.paused_retention,
            checkpoint_interval_s: $settings.checkpoint_interval,
            on_crash: $settings.on_crash,
            disk_mib_per_s: $settings.disk_mib_per_s,
            network_mib_per_s: $settings.network_mib_per_s,
            undo: $settings.no_undo.then_some(false),
            $($rest)*
        }
    };
}

pub(super) use with_option_flags;

#[derive(clap::Args)]
pub(crate) struct Set {
    /// An id or a name
    sandbox: String,
    /// Remove a variable
    #[arg(long, value_name = "NAME")]
    unset_env: Vec<String>,
    /// Remove a label
    #[arg(long, value_name = "KEY")]
    unset_metadata: Vec<String>,
    /// Wake the paused sandbox when a request comes
    #[arg(long, conflicts_with = "no_auto_resume")]
    auto_resume: bool,
    /// Take a checkpoint for each step that changes something
    #[arg(long, conflicts_with = "no_undo")]
    undo: bool,
    #[command(flatten, next_help_heading = "Options that otherwise stay as they are")]
    settings: OptionFlags,
}

impl Set {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut options = with_option_flags!(self.settings, Options {});
        options.auto_resume = options.auto_resume.or(self.auto_resume.then_some(true));
        options.undo = options.undo.or(self.undo.then_some(true));
        for name in self.unset_env {
            let earlier = options.env.get_or_insert_default().insert(name.clone(), None);
            ensure!(earlier.flatten().is_none(), "{name:?} is both set and unset");
        }
        options.check()?;
        let changes_labels = options.metadata.is_some() || !self.unset_metadata.is_empty();
        let is_empty = serde_json::to_value(&options)? == serde_json::to_value(Options::default())?;
        ensure!(changes_labels || !is_empty, "say what to change; `warren set --help` lists it");

        let (client, path) = (context.connect().await?, ["sandboxes", &self.sandbox]);
        if changes_labels {
            let mut labels = client.get::<Sandbox>(&path).await?.metadata;
            labels.retain(|key, _| !self.unset_metadata.contains(key));
            labels.extend(options.metadata.unwrap_or_default());
            options.metadata = Some(labels);
        }
        let request = client.request(Method::PATCH, &path).await?.json(&options);
        context.format.show_only_json(&request.read::<Sandbox>().await?)
    }
}
