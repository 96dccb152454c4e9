//! A tar archive read in place, as a set of files. Its links and `..` lead only to its own members.

mod ignore;
mod item;
mod pack;
mod pattern;

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;

use warren_model::{Error, Result};
use warren_protocol::archive::{Kind, Reader, clean, join, split};

pub(crate) use self::ignore::Ignore;
use self::ignore::ancestors;
use self::item::relative;
pub(crate) use self::item::{Content, Context, Item};
pub use self::pack::pack_context;
use self::pattern::Pattern;
pub(crate) use self::pattern::WILDCARDS;
use crate::streams::{Compression, Slice, about, blocking, decompressed, invalid};
use crate::tree::{Inode, Tree};

impl Context {
    /// A compressed archive is first expanded to a temporary file in `scratch`, up to `limit`.
    pub(crate) async fn open(file: File, scratch: &Path, limit: u64) -> Result<Self> {
        let scratch = scratch.to_owned();
        blocking(limit, move |allowance| {
            let index = || {
                let mut whole = Slice::whole(file)?;
                if Compression::of(&whole)? != Compression::None {
                    let mut plain = tempfile::tempfile_in(scratch)?;
                    io::copy(&mut allowance.meter(decompressed(&whole)?), &mut plain)?;
                    whole = Slice::whole(plain)?;
                }
                let (mut archive, mut tree) = (Reader::new(whole.clone()), Tree::new());
                while let Some((path, member)) = archive.next_member()? {
                    tree.insert(&path, member, (0, archive.position()))?;
                    archive.skip_content()?;
                }
                Ok(Self { file: whole.file, tree: tree.into() })
            };
            index().map_err(about("the archive"))
        })
        .await
    }

    pub(crate) fn file(&self, name: &str) -> Result<Slice> {
        let inode = self.tree.get(&self.tree.resolve(name.as_bytes()).map_err(invalid)?);
        let file = inode.filter(|inode| matches!(inode.member.kind, Kind::File { .. }));
        file.map(|inode| self.content(inode))
            .ok_or_else(|| invalid(format!("the archive has no file {name:?}")))
    }

    /// What `source` names. A wildcard may match nothing. With `parents`, each item is named by
    /// its path, from the `/./` in `source` if it has one.
    pub(crate) fn select(&self, source: &str, parents: bool) -> Result<Vec<Item>> {
        let plain = clean(source.as_bytes());
        let above = clean(source.split_once("/./").map_or("", |(above, _)| above).as_bytes());
        let dropped = ancestors(&above).count();
        let item = |shown: &[u8], path: &[u8]| {
            let mut item = self.item(path)?;
            if parents {
                let kept = shown.splitn(dropped + 1, |&byte| byte == b'/').nth(dropped);
                item.name = kept.unwrap_or(&item.name).into();
            }
            Some(item)
        };
        let Some(wildcard) = source.find(WILDCARDS).filter(|_| self.tree.get(&plain).is_none())
        else {
            return Ok(vec![item(&plain, &plain).ok_or_else(|| missing(source))?]);
        };
        let (start, rest) =
            source.split_at(source[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
        let start = clean(start.as_bytes());
        let real_start = self.tree.resolve(&start).map_err(invalid)?;
        // `**` crosses directories, as in `.dockerignore`, only with `parents`.
        let pattern = Pattern::new(&if parents { rest.into() } else { rest.replace("**", "*") })?;
        let (mut matched, mut items) = (HashSet::new(), Vec::new());
        for (path, _) in self.tree.beneath(&real_start) {
            let below = relative(path, &real_start);
            // A matched directory includes its contents, so skip matches beneath it.
            if pattern.matches(below) && !ancestors(below).any(|it| matched.contains(it)) {
                matched.insert(below);
                items.extend(item(&join(&start, below), path));
            }
        }
        Ok(items)
    }

    /// The file or directory at `path`, renamed to `name`. Wildcards are not expanded.
    pub(crate) fn named(&self, path: &str, name: &[u8]) -> Result<Item> {
        let item = self.item(&clean(path.as_bytes())).ok_or_else(|| missing(path))?;
        Ok(Item { name: name.into(), ..item })
    }

    /// Follows a symlink that a source names, unless it dangles.
    fn item(&self, named: &[u8]) -> Option<Item> {
        let (path, inode) = [self.tree.resolve(named), self.tree.locate(named)]
            .into_iter()
            .flatten()
            .find_map(|path| self.tree.get(&path).cloned().map(|inode| (path, inode)))?;
        Some(match inode.member.kind {
            Kind::Directory => {
                Item { name: Vec::new(), content: Content::Directory(self.clone(), path) }
            }
            _ => Item { name: split(named).1.into(), content: Content::File(self.clone(), inode) },
        })
    }

    fn content(&self, inode: &Inode) -> Slice {
        Slice { file: self.file.clone(), start: inode.position.1, length: inode.member.size() }
    }
}

fn missing(source: &str) -> Error {
    invalid(format!("there is no {source:?}; check the path, and .dockerignore"))
}
