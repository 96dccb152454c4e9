//! `warren cp`.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::Context;
use crate::output::note;
use crate::signals::{Caught, Signals};
use crate::status::{FAILURE, SUCCESS, Status};
use crate::transfer::{Download, Files, Relay, Upload, is_folder};

#[derive(clap::Args)]
pub(crate) struct Cp {
    /// Local paths, or SANDBOX:PATH
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<String>,
    /// SANDBOX:PATH, or a local path; a folder, if there are several sources
    destination: String,
    /// Copy out of this checkpoint of the sandbox, not its present state
    #[arg(long)]
    checkpoint: Option<String>,
    /// Whose home paths start at, and who owns what is copied in [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
}

/// Each has the sandboxes that it concerns, the source's first.
enum Copy<'a> {
    In(&'a str, Upload),
    Out(&'a str, Download),
    Between(&'a str, &'a str, Relay<'a>),
}

impl Cp {
    /// As with `scp`, a failure to copy one source does not stop the others.
    pub(crate) async fn run(self, context: &Context) -> Result<Status> {
        // A source is opened only in its turn. A lone one is checked before any server is started.
        let mut copies = self.sources.iter().map(|it| self.plan(it)).peekable();
        if let Some(Err(error)) = copies.next_if(|first| first.is_err() && self.sources.len() == 1)
        {
            return Err(error);
        }
        let client = context.connect().await?;
        let to = |sandbox| Files {
            client: &client,
            sandbox,
            user: self.user.as_deref(),
            checkpoint: None,
        };
        let from = |sandbox| Files { checkpoint: self.checkpoint.as_deref(), ..to(sandbox) };
        if self.sources.len() > 1 {
            let is_folder = match in_sandbox(&self.destination) {
                Some((sandbox, path)) => is_folder(to(sandbox), path).await?,
                None => self.destination.ends_with('/') || Path::new(&self.destination).is_dir(),
            };
            ensure!(is_folder, "{:?} is not a folder; end it with / to make one", self.destination);
        }
        // Catch signals, so that an interrupt leaves no half-written file.
        let (mut signals, mut status) = (Signals::catch()?, SUCCESS);
        for copy in copies {
            let copying = async {
                match copy? {
                    Copy::In(sandbox, upload) => upload.send(to(sandbox)).await,
                    Copy::Out(sandbox, download) => download.fetch(from(sandbox)).await,
                    Copy::Between(one, other, relay) => relay.copy(from(one), to(other)).await,
                }
            };
            match signals.interrupt(copying).await {
                Ok(()) => {}
                Err(error) if error.is::<Caught>() || self.sources.len() == 1 => return Err(error),
                Err(error) => {
                    note(format_args!("{error:#}"));
                    status = FAILURE;
                }
            }
        }
        Ok(status)
    }

    fn plan<'a>(&'a self, source: &'a str) -> Result<Copy<'a>> {
        Ok(match (in_sandbox(source), in_sandbox(&self.destination)) {
            (None, Some((sandbox, path))) => {
                ensure!(
                    self.checkpoint.is_none(),
                    "a checkpoint cannot change; --checkpoint is only for copying out"
                );
                Copy::In(sandbox, Upload::prepare(source, Some(path))?)
            }
            (Some((sandbox, path)), None) => {
                Copy::Out(sandbox, Download::prepare(path, Some(&self.destination))?)
            }
            (Some((one, source)), Some((other, destination))) => {
                Copy::Between(one, other, Relay::prepare(source, destination)?)
            }
            (None, None) => bail!("{source:?} or the destination must be SANDBOX:PATH"),
        })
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
