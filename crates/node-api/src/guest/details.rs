//! Files described in full, and watched for changes.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use warren_model::{Code, Result, random_bytes};
use warren_protocol::{Change, Details, Reply, Request, Watch};

use super::agent::{Exchange, unexpected_reply};
use super::{Guest, Target};

/// The size limit, as JSON, of a list that is buffered in memory.
const LIST_BYTES: usize = 32 << 20;

impl Guest {
    /// If the path ends in a symlink, describes both the link and its target.
    pub async fn describe(&self, file: Target) -> Result<Details> {
        self.describe_beneath(file, 0).await?.pop().ok_or_else(unexpected_reply)
    }

    /// All that is up to `depth` levels beneath a directory, depth first and in order of name.
    pub async fn describe_beneath(&self, directory: Target, depth: u32) -> Result<Vec<Details>> {
        let exchange = self.ask(&Request::Describe { file: self.place(directory)?, depth }).await?;
        gather(exchange, |reply| if let Reply::Details(it) = reply { Some(*it) } else { None })
            .await
    }

    /// Streams the changes in a directory. The stream ends only with an error.
    pub async fn watch(
        &self,
        directory: Target,
        recursive: bool,
        detailed: bool,
    ) -> Result<BoxStream<'static, Result<Change>>> {
        let watch = Watch { directory: self.place(directory)?, recursive, detailed };
        let mut exchange = self.ask(&Request::Watch(watch)).await?;
        exchange.ready().await?;
        exchange.time_limit = None;
        let changes =
            stream::try_unfold((exchange, self.clone()), async |(mut exchange, guest)| {
                let change = as_change(exchange.reply().await?).ok_or_else(unexpected_reply)?;
                Ok(Some((change, (exchange, guest))))
            });
        Ok(changes.boxed())
    }

    /// Like `watch`, but the guest buffers the changes. Returns an id to pass to `changes`.
    pub async fn add_watcher(
        &self,
        directory: Target,
        recursive: bool,
        detailed: bool,
    ) -> Result<String> {
        let watch = Watch { directory: self.place(directory)?, recursive, detailed };
        let id = hex::encode(random_bytes::<8>());
        self.change(&Request::AddWatcher { id: id.clone(), watch }).await?.done().await?;
        Ok(id)
    }

    /// The changes that the watcher has seen since the last call.
    pub async fn changes(&self, watcher: String) -> Result<Vec<Change>> {
        gather(self.ask(&Request::Changes { id: watcher }).await?, as_change).await
    }

    pub async fn remove_watcher(&self, watcher: String) -> Result<()> {
        self.ask(&Request::RemoveWatcher { id: watcher }).await?.done().await
    }
}

fn as_change(reply: Reply) -> Option<Change> {
    if let Reply::Change(change) = reply { Some(*change) } else { None }
}

async fn gather<T>(mut exchange: Exchange, item: fn(Reply) -> Option<T>) -> Result<Vec<T>> {
    let (mut items, mut bytes) = (Vec::new(), 0);
    loop {
        let reply = exchange.reply().await?;
        if reply == Reply::Done {
            return Ok(items);
        }
        bytes += size_of::<T>() + serde_json::to_vec(&reply).map_or(0, |json| json.len());
        if bytes > LIST_BYTES {
            return Err(Code::TooLarge.because("the list is over 32 MiB; ask for less at a time"));
        }
        items.push(item(reply).ok_or_else(unexpected_reply)?);
    }
}
