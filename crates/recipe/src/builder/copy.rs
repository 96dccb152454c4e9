//! `COPY` and `ADD`, as archives sent to the guest, so that they need no program in it.

use std::io::{self, Write};

use futures_util::TryStreamExt;
use tokio::io::AsyncWriteExt;
use warren_model::Result;

use super::Builder;
use super::stage::State;
use crate::context::{Context, Item, WILDCARDS};
use crate::streams::{Sha256, about, blocking, invalid, produce, too_large};
use crate::words::{MAX_EXPANDED_BYTES, expand, expand_text};
use crate::{CopyFiles, Placement, Source};
use warren_protocol::archive::{Kind, Member, Writer, clean};

/// Each may be matched against every file of the context.
const MAX_SOURCES: usize = 1000;
/// Several sources may match the same files.
const MAX_MATCHES: usize = 500_000;

struct Payload {
    items: Vec<Item>,
    mode: Option<u32>,
    keeps_owners: bool,
}

impl Builder<'_> {
    pub(super) async fn copy(&mut self, state: &mut State, copy: &CopyFiles) -> Result<()> {
        let variables = state.variables();
        let optional =
            |word: &Option<String>| word.as_ref().map(|it| expand(it, &variables)).transpose();
        let (owner, mode) =
            (optional(&copy.owner)?, optional(&copy.mode)?.as_deref().map(octal).transpose()?);
        let destination = expand(&copy.destination, &variables)?;
        let path = state.absolute(&destination)?;
        let into_directory = matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
        if copy.sources.len() > MAX_SOURCES {
            return Err(invalid(format!("it has more than {MAX_SOURCES} sources")));
        }
        let (mut items, mut paths, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut counted = |text: String| {
            bytes += text.len();
            (bytes <= MAX_EXPANDED_BYTES)
                .then_some(text)
                .ok_or_else(|| invalid("its paths and here-documents are over 1 MiB in all"))
        };
        for source in &copy.sources {
            match source {
                Source::Path(word) => paths.push(counted(expand(word, &variables)?)?),
                Source::Text { name, content, expand } => {
                    let content =
                        if *expand { expand_text(content, &variables)? } else { content.clone() };
                    items.push(Item::Text {
                        name: clean(name.as_bytes()),
                        content: counted(content)?,
                    });
                }
            }
        }
        let origin = match &copy.from {
            Some(base) => {
                // One VM at a time.
                state.sandbox = None;
                Some(self.base(base).await?.0)
            }
            None if paths.is_empty() => None,
            None => {
                let context = self.context(copy.context.as_ref()).await?;
                for path in paths.drain(..) {
                    add_matches(&mut items, context.select(&path, copy.extract)?)?;
                }
                None
            }
        };

        // A checkpoint never changes, so its id stands for its files, and nothing is launched.
        let payload = Payload { items, mode, keeps_owners: origin.is_some() };
        let (mut payload, digest) = self.digest(payload).await?;
        let shape = (into_directory, payload.is_one_file(), copy.extract);
        let key = state.key(("copy", &origin, &paths, digest, &path, &owner, mode, shape))?;
        if self.reuse(state, &key).await? {
            return Ok(());
        }
        if let Some(origin) = origin {
            payload.items.extend(self.fetch(&origin, &paths, copy.extract).await?);
        }
        let placement = if payload.is_one_file() && !into_directory {
            Placement::File { path, owner }
        } else {
            Placement::Directory { path, owner }
        };
        let sandbox = state.sandbox(self.backend).await?;
        sandbox.unpack(&placement, produce(move |out| payload.write(out, u64::MAX))).await?;
        state.checkpoint = sandbox.capture(&key).await?;
        Ok(())
    }

    async fn context(&mut self, own: Option<&String>) -> Result<Context> {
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

    async fn digest(&self, payload: Payload) -> Result<(Payload, String)> {
        blocking(self.options.disk_bytes, move |allowance| {
            let mut hash = Sha256::new();
            payload.write(allowance.meter_writes(&mut hash), 0).map_err(about("what is copied"))?;
            Ok((payload, hash.finish()))
        })
        .await
    }

    /// The guest's archives are read like any upload, so they are trusted no more than one.
    async fn fetch(
        &self,
        checkpoint: &str,
        sources: &[String],
        extract: bool,
    ) -> Result<Vec<Item>> {
        let mut sandbox = self.backend.launch(checkpoint).await?;
        let (mut items, mut bytes, failed) = (Vec::new(), 0, about("what is copied"));
        for source in sources {
            let plain = source.split('/').take_while(|name| !name.contains(WILDCARDS));
            let plain = plain.filter(|name| !name.is_empty());
            let mut archive =
                sandbox.pack(&format!("/{}", Vec::from_iter(plain).join("/"))).await?;
            let mut file = tokio::fs::File::from_std(
                tempfile::tempfile_in(&self.options.scratch).map_err(&failed)?,
            );
            while let Some(chunk) = archive.try_next().await? {
                bytes += chunk.len() as u64;
                if bytes > self.options.disk_bytes {
                    return Err(failed(too_large(self.options.disk_bytes)));
                }
                file.write_all(&chunk).await.map_err(&failed)?;
            }
            file.flush().await.map_err(&failed)?;
            add_matches(
                &mut items,
                self.open(file.into_std().await).await?.select(source, extract)?,
            )?;
        }
        Ok(items)
    }
}

impl Payload {
    fn is_one_file(&self) -> bool {
        matches!(self.items[..], [Item::File { .. } | Item::Text { .. }])
    }

    /// No member is dated later than `latest`.
    fn write(&self, out: impl Write, latest: u64) -> io::Result<()> {
        let mut archive = Writer::new(out);
        for item in &self.items {
            item.write(&mut archive, &|member: &mut Member| {
                member.modified = member.modified.min(latest);
                if !self.keeps_owners && !matches!(item, Item::Archive(_)) {
                    (member.uid, member.gid) = (0, 0);
                }
                if !matches!(member.kind, Kind::Symlink(_)) {
                    member.mode = self.mode.unwrap_or(member.mode);
                }
            })?;
        }
        archive.finish().map(drop)
    }
}

fn add_matches(items: &mut Vec<Item>, matches: Vec<Item>) -> Result<()> {
    if items.len() + matches.len() > MAX_MATCHES {
        return Err(invalid(format!("its sources match more than {MAX_MATCHES} names")));
    }
    items.extend(matches);
    Ok(())
}

fn octal(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.ok_or_else(|| invalid(format!("{text:?} is not an octal mode, such as 755")))
}
