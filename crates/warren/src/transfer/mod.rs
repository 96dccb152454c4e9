//! Copying files and folders into and out of a sandbox, streamed.
//!
//! Destinations follow `cp -r`: a copy goes inside one that is a folder or ends in `/`, and a
//! source that ends in `/.` stands for its contents. Local names come only from what the user
//! typed and, below that, from an archive that [`folder`] confines.

mod download;
mod folder;
mod pack;
mod relay;
mod upload;

use anyhow::Result;
use reqwest::Method;
use warren_client::{Client, Request};
use warren_model::FileInfo;

pub(crate) use self::download::Download;
pub(crate) use self::relay::Relay;
pub(crate) use self::upload::{Upload, is_folder};

/// The mode for a file reached through a symlink, whose own mode is meaningless.
const PLAIN_MODE: u32 = 0o644;
/// How many chunks may be queued between the network and the disk.
const PIECES_AHEAD: usize = 16;

/// A sandbox's files, as one user sees them.
#[derive(Clone, Copy)]
pub(crate) struct Files<'a> {
    pub client: &'a Client,
    pub sandbox: &'a str,
    pub user: Option<&'a str>,
    /// A checkpoint to read from, instead of the live sandbox.
    pub checkpoint: Option<&'a str>,
}

impl Files<'_> {
    async fn request(&self, method: Method, route: Option<&str>, path: &str) -> Result<Request> {
        let segments: Vec<_> =
            ["sandboxes", self.sandbox, "files"].into_iter().chain(route).collect();
        let query = [("path", Some(path)), ("user", self.user), ("checkpoint", self.checkpoint)];
        Ok(self.client.request(method, &segments).await?.query(&query))
    }

    async fn stat(&self, path: &str) -> Result<FileInfo> {
        self.request(Method::GET, Some("stat"), path).await?.read().await
    }
}

/// The last part of a path as it was typed, unless that stands for a folder's contents.
fn base_name(path: &str) -> Option<&str> {
    let name = path.trim_end_matches('/').rsplit('/').next()?;
    (!matches!(name, "" | "." | "..") && path.trim_end_matches('/') != "~").then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_base_name_never_leads_elsewhere() {
        assert_eq!(["a", "/x/a", "x/a//", "../a"].map(base_name), [Some("a"); 4]);
        assert_eq!(["", "/", ".", "a/.", "a/..", "a/../", "~"].map(base_name), [None; 7]);
    }
}
