//! Copies files and folders from one sandbox to another, streamed through this process.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::{Body, Method};
use warren_client::code_of;
use warren_model::{Code, FileType, Sandbox, limits};

use super::upload::place_in;
use super::{Files, PLAIN_MODE, base_name};

pub(crate) struct Relay<'a> {
    source: &'a str,
    destination: &'a str,
}

impl<'a> Relay<'a> {
    pub(crate) fn prepare(source: &'a str, destination: &'a str) -> Result<Self> {
        limits::check_path("SOURCE", source)?;
        limits::check_path("DESTINATION", destination)?;
        Ok(Self { source, destination })
    }

    pub(crate) async fn copy(&self, from: Files<'_>, to: Files<'_>) -> Result<()> {
        self.stream(from, to).await.with_context(|| format!("cannot copy {:?}", self.source))
    }

    async fn stream(&self, from: Files<'_>, to: Files<'_>) -> Result<()> {
        let found = from.stat(self.source).await?;
        let path = place_in(to, self.destination, base_name(self.source)).await?;
        if is_live_in(from, to).await? {
            let folder = to.stat(".").await?.path;
            let (source, path) = (Path::new(&found.path), Path::new(&folder).join(&path));
            ensure!(!path.starts_with(source), "the destination is that path, or inside it");
        }
        let (reply, request) =
            match from.request(Method::GET, None, self.source).await?.send().await {
                // A folder, or a link to one.
                Err(error) if code_of(&error) == Some(Code::FileConflict) => (
                    from.request(Method::GET, Some("archive"), self.source).await?.send().await?,
                    to.request(Method::PUT, Some("archive"), &path).await?,
                ),
                reply => {
                    let mode =
                        if found.kind == FileType::File { found.mode & 0o777 } else { PLAIN_MODE };
                    let request = to.request(Method::PUT, None, &path).await?;
                    (reply?, request.query(&[("mode", format!("{mode:o}"))]))
                }
            };
        request.body(Body::wrap_stream(reply.bytes_stream())).send().await.map(drop)
    }
}

/// Whether `from` is the present state of the sandbox that `to` is. Either may give an id or a name.
async fn is_live_in(from: Files<'_>, to: Files<'_>) -> Result<bool> {
    let id = async |files: Files<'_>| {
        anyhow::Ok(files.client.get::<Sandbox>(&["sandboxes", files.sandbox]).await?.id)
    };
    Ok(from.checkpoint.is_none() && id(from).await? == id(to).await?)
}
