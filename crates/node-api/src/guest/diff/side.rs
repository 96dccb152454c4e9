//! One of the two guests in a comparison.

use futures_util::TryStreamExt;
use warren_model::{Code, Result};
use warren_protocol::{Entry, Request};

use crate::guest::agent::Exchange;
use crate::guest::files::next_entry;
use crate::guest::{ByteStream, Guest, Target};

pub(super) struct Side {
    guest: Guest,
    walk: Exchange,
    /// The entry that the walk has reached.
    pub next: Option<Entry>,
}

impl Side {
    /// A root that is missing is an empty walk.
    pub(super) async fn start(guest: Guest, root: &Target) -> Result<Self> {
        let mut walk = guest.ask(&Request::Walk { root: guest.place(root.clone())? }).await?;
        let next = match next_entry(&mut walk).await {
            Err(error) if error.code == Code::FileNotFound => None,
            first => first?,
        };
        Ok(Self { guest, walk, next })
    }

    pub(super) async fn advance(&mut self) -> Result<Option<Entry>> {
        let following = next_entry(&mut self.walk).await?;
        Ok(std::mem::replace(&mut self.next, following))
    }

    pub(super) async fn open(&self, file: &Entry) -> Result<ByteStream> {
        let root = Target { path: file.path.clone(), user: Some("0".into()) };
        Ok(self.guest.read(root, 0, None).await?.1)
    }

    /// `None` if the file is longer than `limit`.
    pub(super) async fn read(&self, file: &Entry, limit: usize) -> Result<Option<Vec<u8>>> {
        if file.size > limit as u64 {
            return Ok(None);
        }
        let (mut pieces, mut content) = (self.open(file).await?, Vec::new());
        while let Some(piece) = pieces.try_next().await? {
            content.extend_from_slice(&piece);
            if content.len() > limit {
                return Ok(None);
            }
        }
        Ok(Some(content))
    }
}
