//! Files and archives, streamed both ways. Only the agent is held to a deadline, so a slow
//! client may take as long as it likes.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use warren_model::{FileInfo, FileType, Page, Paging, Result, limits};
use warren_protocol::frame::Kind;
use warren_protocol::{Attributes, Entry, EntryKind, ImportTarget, Reply, Request, UserPath};

use super::Guest;
use super::agent::{Exchange, unexpected_reply};

/// The timeout for requests that process a whole tree, and send nothing until they are done.
const TREE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// Room for a path and a link's target, even if each invalid UTF-8 byte expands to three.
const MAX_ENTRY_TEXT_BYTES: usize = 32 << 10;

/// A download. If it is cut short, it ends with an error.
pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// A path in the guest, and the user who accesses it and owns whatever is created. A relative path
/// starts at the template's working directory, or else at that user's home.
#[derive(Clone, Debug)]
pub struct Target {
    pub path: String,
    /// The sandbox's default user if absent.
    pub user: Option<String>,
}

impl Guest {
    /// Follows links. The size of a file in `/proc` says nothing of its length.
    pub async fn read(
        &self,
        file: Target,
        offset: u64,
        length: Option<u64>,
    ) -> Result<(FileInfo, ByteStream)> {
        self.download(Request::Read { file: self.place(file)?, offset, length }).await
    }

    /// A tar archive of the directory's contents.
    pub async fn pack(&self, directory: Target) -> Result<ByteStream> {
        Ok(self.download(Request::Pack { directory: self.place(directory)? }).await?.1)
    }

    /// If `content` yields an error, an existing file is left as it was.
    pub async fn write(
        &self,
        file: Target,
        mode: Option<u32>,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<FileInfo> {
        let (path, file) = (file.path.clone(), self.place(file)?);
        self.file_step(&path, self.upload(Request::Write { file, mode }, content)).await
    }

    /// As `write`, unless the file's contents no longer have this digest.
    pub async fn replace(
        &self,
        file: Target,
        mode: Option<u32>,
        sha256: [u8; 32],
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<FileInfo> {
        let (path, file) = (file.path.clone(), self.place(file)?);
        self.file_step(&path, self.upload(Request::Replace { file, mode, sha256 }, content)).await
    }

    /// Writes in place, as most programs do, so a failure leaves part of the file.
    pub async fn overwrite(
        &self,
        file: Target,
        attributes: Attributes,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<FileInfo> {
        let (path, file) = (file.path.clone(), self.place(file)?);
        self.file_step(&path, self.upload(Request::Overwrite { file, attributes }, content)).await
    }

    /// Takes a tar archive, plain or gzipped.
    pub async fn unpack(
        &self,
        directory: Target,
        archive: impl Stream<Item = Result<Bytes>>,
    ) -> Result<FileInfo> {
        let (summary, directory) =
            (format!("unpack into {}", directory.path), self.place(directory)?);
        self.file_step(&summary, self.upload(Request::Unpack { directory }, archive)).await
    }

    /// As `unpack`, keeping owners, special bits, devices and xattrs.
    pub async fn import(&self, placement: ImportTarget, archive: ByteStream) -> Result<()> {
        self.upload(Request::Import { placement }, archive).await.map(drop)
    }

    /// An archive of `path`, to pass to `import`. It is empty if the path does not exist.
    pub async fn export(&self, path: &str) -> Result<ByteStream> {
        Ok(self.download(Request::Export { path: path.into() }).await?.1)
    }

    /// Does not follow a final symlink, like `lstat`.
    pub async fn stat(&self, file: Target) -> Result<FileInfo> {
        described(&mut self.ask(&Request::Stat { file: self.place(file)? }).await?).await
    }

    /// One page of a directory's entries, sorted by name.
    pub async fn list(&self, directory: Target, paging: Paging) -> Result<Page<FileInfo>> {
        let limit = paging.checked_limit()?;
        let request = Request::List {
            directory: self.place(directory)?,
            after: paging.cursor,
            limit: limit + 1,
        };
        let mut exchange = self.ask(&request).await?;
        let mut files = Vec::new();
        while let Some(entry) = next_entry(&mut exchange).await? {
            if files.len() > limit as usize {
                return Err(unexpected_reply());
            }
            files.push(file_info(entry));
        }
        Ok(Page::cut(files, limit, |file| file.name.clone()))
    }

    pub async fn make_directory(&self, directory: Target) -> Result<FileInfo> {
        let summary = format!("make directory {}", directory.path);
        let request = Request::MakeDirectory { directory: self.place(directory)? };
        self.file_step(&summary, async { described(&mut self.change(&request).await?).await }).await
    }

    pub async fn set_mode(&self, file: Target, mode: u32) -> Result<FileInfo> {
        let summary = format!("change the mode of {}", file.path);
        let request = Request::SetMode { file: self.place(file)?, mode };
        self.file_step(&summary, async { described(&mut self.change(&request).await?).await }).await
    }

    pub async fn rename(&self, from: Target, to: String) -> Result<FileInfo> {
        limits::check_path("to", &to)?;
        let summary = format!("move {} to {to}", from.path);
        let request =
            Request::Move { from: self.place(from)?, to: self.endpoint.defaults.locate(to) };
        self.file_step(&summary, async { described(&mut self.change_tree(request).await?).await })
            .await
    }

    /// Removes a file, a link or an empty directory.
    pub async fn remove(&self, file: Target) -> Result<()> {
        self.delete(file, false).await
    }

    pub async fn remove_all(&self, file: Target) -> Result<()> {
        self.delete(file, true).await
    }

    async fn delete(&self, file: Target, recursive: bool) -> Result<()> {
        let summary = format!("delete {}", file.path);
        let request = Request::Remove { file: self.place(file)?, recursive };
        self.file_step(&summary, async { self.change_tree(request).await?.done().await }).await
    }

    pub(super) fn place(&self, Target { path, user }: Target) -> Result<UserPath> {
        limits::check_path("path", &path)?;
        let user = user.unwrap_or_else(|| self.endpoint.defaults.user.clone());
        limits::check_text("user", &user, limits::USER_BYTES)?;
        Ok(UserPath { path: self.endpoint.defaults.locate(path), user })
    }

    pub(super) async fn change_tree(&self, request: Request) -> Result<Exchange> {
        let mut exchange = self.change(&request).await?;
        exchange.time_limit = Some(TREE_TIMEOUT);
        Ok(exchange)
    }

    async fn download(&self, request: Request) -> Result<(FileInfo, ByteStream)> {
        let mut exchange = self.ask(&request).await?;
        let info = described(&mut exchange).await?;
        let content = stream::try_unfold((exchange, self.clone()), |(mut exchange, guest)| async {
            let data = exchange.data().await?;
            Ok((!data.is_empty()).then_some((data, (exchange, guest))))
        });
        Ok((info, content.boxed()))
    }

    async fn upload(
        &self,
        request: Request,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<FileInfo> {
        let mut exchange = self.change_tree(request).await?;
        exchange.ready().await?;
        let mut content = pin!(content);
        while let Some(data) = content.next().await {
            if exchange.send_data(&data?).await.is_err() || exchange.has_spoken() {
                // The agent's own error is more useful than a broken pipe.
                return Err(exchange.reply().await.err().unwrap_or_else(unexpected_reply));
            }
        }
        exchange.send(Kind::Data, &[]).await?;
        described(&mut exchange).await
    }
}

/// `None` at the end of a list.
pub(super) async fn next_entry(exchange: &mut Exchange) -> Result<Option<Entry>> {
    let text_bytes =
        |entry: &Entry| entry.path.len() + entry.link_target.as_ref().map_or(0, String::len);
    match exchange.reply().await? {
        Reply::Entry(entry) if text_bytes(&entry) <= MAX_ENTRY_TEXT_BYTES => Ok(Some(entry)),
        Reply::Done => Ok(None),
        _ => Err(unexpected_reply()),
    }
}

async fn described(exchange: &mut Exchange) -> Result<FileInfo> {
    next_entry(exchange).await?.map(file_info).ok_or_else(unexpected_reply)
}

fn file_info(entry: Entry) -> FileInfo {
    FileInfo {
        name: entry.path.rsplit('/').next().unwrap_or_default().to_owned(),
        kind: match entry.kind {
            EntryKind::File => FileType::File,
            EntryKind::Directory => FileType::Directory,
            EntryKind::Symlink => FileType::Symlink,
            EntryKind::Other => FileType::Other,
        },
        size: entry.size,
        mode: entry.mode & 0o7777,
        uid: entry.uid,
        gid: entry.gid,
        modified_at: Timestamp::from_nanosecond(entry.modified_unix_nanos.into())
            .unwrap_or_default(),
        link_target: entry.link_target,
        path: entry.path,
    }
}
