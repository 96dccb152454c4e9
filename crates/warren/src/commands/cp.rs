//! `warren cp`.

use anyhow::{Result, bail, ensure};

use super::Context;
use crate::signals::Signals;
use crate::transfer::{Download, Files, Upload};

#[derive(clap::Args)]
pub(crate) struct Cp {
    /// A local path, or SANDBOX:PATH
    source: String,
    /// SANDBOX:PATH, or a local path
    destination: String,
    /// Copy out of this checkpoint of the sandbox, not its present state
    #[arg(long)]
    checkpoint: Option<String>,
    /// Whose home paths start at, and who owns what is copied in [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
}

enum Copy {
    In(Upload),
    Out(Download),
}

impl Cp {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let (sandbox, copy) = match (in_sandbox(&self.source), in_sandbox(&self.destination)) {
            (None, Some((sandbox, path))) => {
                ensure!(
                    self.checkpoint.is_none(),
                    "a checkpoint cannot change; --checkpoint is only for copying out"
                );
                (sandbox, Copy::In(Upload::prepare(&self.source, Some(path))?))
            }
            (Some((sandbox, path)), None) => {
                (sandbox, Copy::Out(Download::prepare(path, Some(&self.destination))?))
            }
            _ => bail!(
                "exactly one side must be SANDBOX:PATH; put ./ before a local name that has a colon"
            ),
        };
        let client = context.connect().await?;
        let files = Files {
            client: &client,
            sandbox,
            user: self.user.as_deref(),
            checkpoint: self.checkpoint.as_deref(),
        };
        // Catch signals, so that an interrupt leaves no half-written file.
        let mut signals = Signals::catch()?;
        match copy {
            Copy::In(upload) => signals.interrupt(upload.send(files)).await,
            Copy::Out(download) => signals.interrupt(download.fetch(files)).await,
        }
    }
}

fn in_sandbox(argument: &str) -> Option<(&str, &str)> {
    let (sandbox, path) = argument.split_once(':')?;
    let is_name = sandbox.starts_with(|first: char| first.is_ascii_alphanumeric())
        && sandbox.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    is_name.then_some((sandbox, if path.is_empty() { "./" } else { path }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_names_a_sandbox_only_after_a_name() {
        assert_eq!(
            ["box:a:b", "box:"].map(in_sandbox),
            [Some(("box", "a:b")), Some(("box", "./"))]
        );
        assert_eq!(["./a:b", "/a:b", "a b:c", ":a", "plain"].map(in_sandbox), [None; 5]);
    }
}
