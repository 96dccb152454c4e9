//! `COPY` and `ADD`.

use warren_model::Result;
use warren_protocol::archive::clean;

use super::download::Download;
use super::payload::Payload;
use super::state::{Builder, State};
use super::{Event, Network};
use crate::context::{Ignore, Item, WILDCARDS};
use crate::recipe::is_url;
use crate::streams::invalid;
use crate::words::{MAX_EXPANDED_BYTES, Variables, expand, expand_optional, expand_text};
use crate::{CopyFiles, ImportTarget, Source};

/// Counts `--exclude` patterns too. Each may be matched against every file of the context.
const MAX_SOURCES: usize = 1000;

/// A step's sources, with their variables expanded.
#[derive(Default)]
struct Sources {
    texts: Vec<Item>,
    paths: Vec<String>,
    downloads: Vec<Download>,
    exclude: Vec<String>,
    /// Whether `--checksum` pins the content of the downloads.
    is_pinned: bool,
}

impl Sources {
    fn expand(copy: &CopyFiles, variables: &Variables) -> Result<Self> {
        if copy.sources.len() + copy.exclude.len() > MAX_SOURCES {
            return Err(invalid(format!("it has more than {MAX_SOURCES} sources")));
        }
        let checksum = expand_optional(&copy.checksum, variables)?.filter(|it| !it.is_empty());
        let (mut sources, mut bytes) =
            (Self { is_pinned: checksum.is_some(), ..Self::default() }, 0);
        let mut counted = |text: String| {
            bytes += text.len();
            (bytes <= MAX_EXPANDED_BYTES)
                .then_some(text)
                .ok_or_else(|| invalid("its paths and here-documents are over 1 MiB in all"))
        };
        for source in &copy.sources {
            match source {
                Source::Path(word) => match counted(expand(word, variables)?)? {
                    url if copy.extract && is_url(&url) => {
                        let download = Download::new(&url, checksum.as_deref(), copy.keep_git_dir);
                        sources.downloads.push(download?);
                    }
                    path => sources.paths.push(path),
                },
                Source::Text { name, content, expand } => {
                    let content =
                        if *expand { expand_text(content, variables)? } else { content.clone() };
                    sources.texts.push(Item::text(
                        &clean(name.as_bytes()),
                        counted(content)?,
                        0o644,
                    ));
                }
            }
        }
        for word in &copy.exclude {
            sources.exclude.push(counted(expand(word, variables)?)?);
        }
        if sources.is_pinned && (copy.sources.len(), sources.downloads.len()) != (1, 1) {
            return Err(invalid("--checksum needs one source, which is a URL"));
        }
        Ok(sources)
    }
}

impl Builder<'_> {
    pub(super) async fn copy(&mut self, state: &mut State, copy: &CopyFiles) -> Result<()> {
        let variables = state.variables();
        let flag = |word| -> Result<_> {
            Ok(expand_optional(word, &variables)?.filter(|text| !text.is_empty()))
        };
        let owner = flag(&copy.owner)?;
        let mode = flag(&copy.mode)?.map(|it| it.parse()).transpose()?;
        let destination = expand(&copy.destination, &variables)?;
        let path = state.absolute(&destination)?;
        let into_directory =
            copy.parents || matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
        let Sources { texts, mut paths, mut downloads, exclude, is_pinned } =
            Sources::expand(copy, &variables)?;
        let (unpacks_files, unpacks_downloads) =
            (copy.unpack.unwrap_or(copy.extract), copy.unpack.unwrap_or(false));
        let ignore = Ignore::new(exclude.iter().map(String::as_str))?;
        let mut payload = Payload { items: texts, ignore, mode, keeps_owners: copy.from.is_some() };

        // First gather the sources whose content must be hashed into the cache key.
        let mut origin = None;
        if let Some(base) = &copy.from {
            origin = Some(self.origin(state, base).await?);
        } else if !paths.is_empty() {
            let context = self.context(copy.context.as_ref()).await?;
            for path in paths.drain(..) {
                payload.add(context.select(&path, copy.parents)?, unpacks_files)?;
            }
        }
        if !is_pinned {
            let items = self.download(state, std::mem::take(&mut downloads)).await?;
            payload.add(items, unpacks_downloads)?;
        }
        let (mut payload, digest) = self.digest(payload).await?;
        let shape = (into_directory, payload.is_one_file(), unpacks_files);
        let inputs = ("copy", &origin, &paths, digest, &path, &owner, &payload.mode, shape);
        let key = match downloads.is_empty() && exclude.is_empty() && !copy.parents {
            true => state.key(inputs)?,
            false => state.key((inputs, &downloads, unpacks_downloads, exclude, copy.parents))?,
        };
        if self.reuse(state, &key).await? {
            return Ok(());
        }

        // These sources are keyed by checkpoint id or checksum, so only a cache miss fetches them.
        payload.add(self.download(state, downloads).await?, unpacks_downloads)?;
        if let Some(origin) = origin {
            let mut sandbox = self.backend.launch(&origin, Network::None).await?;
            let mut room = self.options.disk_bytes;
            for source in &paths {
                let plain = source.split('/').take_while(|name| !name.contains(WILDCARDS));
                let plain = Vec::from_iter(plain.filter(|name| !name.is_empty())).join("/");
                let archive = self.export(&mut *sandbox, &format!("/{plain}"), &mut room).await?;
                payload
                    .add(self.open(archive).await?.select(source, copy.parents)?, unpacks_files)?;
            }
        }
        let placement = if payload.is_one_file() && !into_directory {
            ImportTarget::File { path, owner }
        } else {
            ImportTarget::Directory { path, owner }
        };
        let sandbox = state.sandbox(self.backend).await?;
        if payload.items.is_empty() {
            self.backend.report(Event::Warning("no file matches, so nothing is copied"));
        } else {
            sandbox.unpack(&placement, payload.into_archive()).await?;
        }
        state.checkpoint = sandbox.capture(&key).await?;
        Ok(())
    }
}
