//! `warren volume`, and the flag that mounts one.

use anyhow::{Context as _, Result};
use warren_client::escape;
use warren_model::{CreateVolume, Volume, VolumeMount};

use super::Context;
use crate::output;

#[derive(clap::Subcommand)]
pub(crate) enum VolumeCommand {
    /// Create a volume
    #[command(
        after_help = "Example:\n  warren volume create data && warren run --volume data:/data -- ls /data"
    )]
    Create {
        name: String,
        /// The most that it may hold, all of which counts against the quota [default: 10240]
        #[arg(long, value_name = "MIB")]
        size_mib: Option<u32>,
    },
    /// List volumes
    Ls,
    /// Delete a volume, and all that is in it
    Rm { name: String },
}

impl VolumeCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        match self {
            Self::Create { name, size_mib } => {
                let request = client.post(&["volumes"], &CreateVolume { name, size_mib }).await?;
                context.format.show(&request.read::<Volume>().await?, |it| escape(&it.id))
            }
            Self::Ls => {
                let volumes: Vec<Volume> = client.list(&["volumes"], &[]).await?;
                context.format.list(volumes, ["NAME", "ID", "SIZE", "CREATED"], |it| {
                    let size = format!("{} MiB", it.size_mib);
                    [it.name.clone(), it.id.clone(), size, output::time(it.created_at)]
                })
            }
            Self::Rm { name } => client.delete(&["volumes", &name]).await,
        }
    }
}

#[derive(clap::Args)]
pub(super) struct Mounts {
    /// Mount a volume at an absolute path, read-only with `:ro`
    #[arg(long = "volume", value_name = "NAME:PATH[:ro]", value_parser = mount)]
    volumes: Vec<VolumeMount>,
}

impl Mounts {
    /// `None` if there are none, which leaves what a fork inherits as it is.
    pub(super) fn given(&self) -> Option<Vec<VolumeMount>> {
        (!self.volumes.is_empty()).then(|| self.volumes.clone())
    }
}

fn mount(text: &str) -> Result<VolumeMount> {
    let usage = "write it as NAME:PATH or NAME:PATH:ro";
    let (name, path, access) = match text.split(':').collect::<Vec<_>>()[..] {
        [name, path] => Some((name, path, "rw")),
        [name, path, access @ ("ro" | "rw")] => Some((name, path, access)),
        _ => None,
    }
    .context(usage)?;
    anyhow::ensure!(
        !name.starts_with(['.', '/', '~']),
        "a host's folder cannot be mounted; give a volume's name, or copy it in with `warren cp`"
    );
    Ok(VolumeMount { name: name.into(), path: path.into(), read_only: access == "ro" })
}
