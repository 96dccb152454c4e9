//! `warren diff`.

use std::io::IsTerminal;

use anyhow::Result;
use reqwest::Method;
use warren_client::escape;

use super::Context;
use crate::output::{self, note};
use crate::progress::Progress;

#[derive(clap::Args)]
pub(crate) struct Diff {
    /// An id or a name
    sandbox: String,
    /// The earlier state: a checkpoint, or another sandbox [default: the sandbox's start]
    from: Option<String>,
    /// The later state, likewise [default: the sandbox as it is now]
    to: Option<String>,
    /// Show what this step changed
    #[arg(long, value_name = "N", conflicts_with_all = ["from", "before"])]
    step: Option<u64>,
    /// Start from before this step
    #[arg(long, value_name = "N", conflicts_with = "from")]
    before: Option<u64>,
    /// Look only under this folder. A patch's paths start there
    #[arg(long)]
    path: Option<String>,
    /// Leave out a name at any depth, or a path; globs work
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Print a patch that `git apply` takes, without .git
    #[arg(long, conflicts_with = "json")]
    patch: bool,
}

impl Diff {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let request = client.request(Method::GET, &["sandboxes", &self.sandbox, "diff"]).await?;
        let request = request
            .query(&[("from", self.from), ("to", self.to), ("path", self.path)])
            .query(&[("step", self.step), ("before", self.before)])
            .query(&Vec::from_iter(self.exclude.iter().map(|glob| ("exclude", glob))));
        if self.patch {
            let is_shown = std::io::stdout().is_terminal();
            let request = request.query(&[("format", "patch")]).query(&[("binary", !is_shown)]);
            let reading = async { anyhow::Ok(request.send().await?.bytes().await?) };
            let patch = Progress::during("Comparing", reading).await?;
            return if is_shown { output::print(&harmless(&patch)) } else { output::write(&patch) };
        }
        let diff: warren_model::Diff = Progress::during("Comparing", request.read()).await?;
        context.format.show(&diff, |diff| {
            let kinds = [("A", &diff.added), ("M", &diff.changed), ("D", &diff.removed)];
            let mut lines: Vec<_> = kinds
                .iter()
                .flat_map(|(mark, paths)| paths.iter().map(move |path| (path, mark)))
                .collect();
            lines.sort();
            let lines = lines.iter().map(|(path, mark)| format!("{mark} {}", escape(path)));
            Vec::from_iter(lines).join("\n")
        })?;
        if diff.truncated {
            note("there are more differences than these; narrow them with --path");
        }
        Ok(())
    }
}

/// The text is the guest's, so a terminal must not act on any of it but tabs.
fn harmless(patch: &[u8]) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(escape)).join("\t");
    Vec::from_iter(String::from_utf8_lossy(patch).split_terminator('\n').map(line)).join("\n")
}
