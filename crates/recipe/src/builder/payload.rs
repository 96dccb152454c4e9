//! Files on their way into a sandbox, and out of one. They travel as archives, so that a step
//! needs no program in the guest.

use std::fs::File;
use std::io::{self, Write};

use futures_util::TryStreamExt;
use tokio::io::AsyncWriteExt;
use warren_model::Result;
use warren_protocol::archive::{Kind, Member, Writer};

use super::Sandbox;
use super::mode::Mode;
use super::state::Builder;
use crate::ByteStream;
use crate::context::Context;
use crate::context::{Content, Ignore, Item};
use crate::streams::{Sha256, about, blocking, invalid, produce, too_large};

/// Bounds the total, since several sources may match the same files.
const MAX_ITEMS: usize = 500_000;

#[derive(Default)]
pub(super) struct Payload {
    pub items: Vec<Item>,
    pub ignore: Ignore,
    pub mode: Option<Mode>,
    /// If false, root owns every file except the members of unpacked archives.
    pub keeps_owners: bool,
}

impl Payload {
    /// A payload of one item, which keeps its owners.
    pub(super) fn of(item: Item) -> Self {
        Self { items: vec![item], keeps_owners: true, ..Self::default() }
    }

    pub(super) fn add(&mut self, items: Vec<Item>, unpack: bool) -> Result<()> {
        if self.items.len() + items.len() > MAX_ITEMS {
            return Err(invalid(format!("its sources match more than {MAX_ITEMS} names")));
        }
        let items = items.into_iter().filter(|item| !self.ignore.excludes(&item.name));
        self.items.extend(items.map(|item| if unpack { item.unpacked() } else { item }));
        Ok(())
    }

    pub(super) fn is_one_file(&self) -> bool {
        matches!(self.items[..], [Item { content: Content::File(..) | Content::Text(..), .. }])
    }

    pub(super) fn into_archive(self) -> ByteStream {
        produce(move |out| self.write(out, u64::MAX))
    }

    /// Writes the archive, clamping each member's mtime to `latest`.
    fn write(&self, out: impl Write, latest: u64) -> io::Result<()> {
        let mut archive = Writer::new(out);
        for item in &self.items {
            item.write(&mut archive, &self.ignore, &|member: &mut Member| {
                member.modified = member.modified.min(latest);
                if !self.keeps_owners && !matches!(item.content, Content::Archive(_)) {
                    (member.uid, member.gid) = (0, 0);
                }
                if let Some(mode) = &self.mode
                    && !matches!(member.kind, Kind::Symlink(_))
                {
                    member.mode = mode.apply(member.mode, member.kind == Kind::Directory);
                }
            })?;
        }
        archive.finish().map(drop)
    }
}

impl Builder<'_> {
    /// Hashes the payload, ignoring mtimes.
    pub(super) async fn digest(&self, payload: Payload) -> Result<(Payload, String)> {
        blocking(self.options.disk_bytes, move |allowance| {
            let mut hash = Sha256::new();
            payload.write(allowance.meter_writes(&mut hash), 0).map_err(about("what is copied"))?;
            Ok((payload, hash.finish()))
        })
        .await
    }

    /// Opens the step's own context, the upload `own`, or else the build's.
    pub(super) async fn context(&mut self, own: Option<&String>) -> Result<Context> {
        let id = own
            .or(self.recipe.context.as_ref())
            .ok_or_else(|| invalid("the build has no context"))?;
        match self.context.take().filter(|(open, _)| open == id) {
            Some(open) => Ok(self.context.insert(open).1.clone()),
            None => {
                let context = self.open(self.backend.upload(id).await?).await?;
                Ok(self.context.insert((id.clone(), context)).1.clone())
            }
        }
    }

    /// Indexes an archive. One from a guest is as untrusted as an upload, and takes the same path.
    pub(super) async fn open(&self, archive: File) -> Result<Context> {
        Context::open(archive, &self.options.scratch, self.options.disk_bytes).await
    }

    /// Archives `path` into an anonymous temporary file, and subtracts its size from `room`.
    pub(super) async fn export(
        &self,
        sandbox: &mut dyn Sandbox,
        path: &str,
        room: &mut u64,
    ) -> Result<File> {
        let (mut archive, failed) = (sandbox.pack(path).await?, about("what is copied"));
        let file = tempfile::tempfile_in(&self.options.scratch).map_err(&failed)?;
        let mut file = tokio::fs::File::from_std(file);
        while let Some(chunk) = archive.try_next().await? {
            let left = room.checked_sub(chunk.len() as u64);
            *room = left.ok_or_else(|| failed(too_large(self.options.disk_bytes)))?;
            file.write_all(&chunk).await.map_err(&failed)?;
        }
        file.flush().await.map_err(&failed)?;
        Ok(file.into_std().await)
    }
}
