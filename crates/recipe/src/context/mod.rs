//! A tar archive read in place, as a set of files. Its links and `..` lead only to its own members.

mod pack;
mod pattern;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

pub use pack::pack_context;
use pattern::Pattern;
pub(crate) use pattern::WILDCARDS;
use warren_model::Result;

use crate::streams::{Compression, Slice, about, blocking, decompressed, invalid};
use crate::tree::{Inode, Tree};
use warren_protocol::archive::{Kind, Member, Reader, Writer, clean, shown, split};

#[derive(Clone)]
pub(crate) struct Context {
    file: Arc<File>,
    tree: Arc<Tree>,
}

/// What one source of a `COPY` stands for.
pub(crate) enum Item {
    Text {
        name: Vec<u8>,
        content: String,
    },
    File {
        context: Context,
        name: Vec<u8>,
        inode: Arc<Inode>,
    },
    /// Its contents, without itself.
    Directory {
        context: Context,
        path: Vec<u8>,
    },
    Archive(Slice),
}

impl Context {
    /// A compressed archive is first expanded to a nameless file in `scratch`, up to `limit`.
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

    /// What `source` names, which must be something. With `extract`, archives are recognised.
    pub(crate) fn select(&self, source: &str, extract: bool) -> Result<Vec<Item>> {
        let mut paths = vec![clean(source.as_bytes())];
        if let Some(wildcard) = source.find(WILDCARDS)
            && self.tree.get(&paths[0]).is_none()
        {
            let (start, rest) =
                source.split_at(source[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
            let start = self.tree.resolve(&clean(start.as_bytes())).map_err(invalid)?;
            // Here, unlike in `.dockerignore`, two stars mean the same as one.
            let pattern = Pattern::new(&rest.replace("**", "*"))?;
            let all = self.tree.beneath(&start).map(|(path, _)| path);
            paths =
                all.filter(|path| pattern.matches(relative(path, &start))).map(Vec::from).collect();
        }
        let items: Vec<_> = paths.iter().filter_map(|path| self.item(path, extract)).collect();
        if items.is_empty() {
            return Err(invalid(format!(
                "there is no {source:?} to copy; check the path, and .dockerignore"
            )));
        }
        Ok(items)
    }

    /// A link that a source names is followed, if it leads anywhere.
    fn item(&self, named: &[u8], extract: bool) -> Option<Item> {
        let (path, inode) = [self.tree.resolve(named), self.tree.locate(named)]
            .into_iter()
            .flatten()
            .find_map(|path| self.tree.get(&path).cloned().map(|inode| (path, inode)))?;
        let context = self.clone();
        Some(match inode.member.kind {
            Kind::Directory => Item::Directory { context, path },
            Kind::File { .. } if extract && is_archive(&self.content(&inode)) => {
                Item::Archive(self.content(&inode))
            }
            _ => Item::File { context, name: split(named).1.into(), inode },
        })
    }

    fn content(&self, inode: &Inode) -> Slice {
        Slice { file: self.file.clone(), start: inode.position.1, length: inode.member.size() }
    }
}

impl Item {
    /// Appends its members, each passed through `adjust`.
    pub(crate) fn write(
        &self,
        out: &mut Writer<impl Write>,
        adjust: &dyn Fn(&mut Member),
    ) -> io::Result<()> {
        let mut append = |name: &[u8], mut member: Member, content: &mut dyn Read| {
            adjust(&mut member);
            out.append(name, &member, content)
        };
        match self {
            Self::Text { name, content } => {
                let member = Member::new(Kind::File { size: content.len() as u64 }, 0o644);
                append(name, member, &mut content.as_bytes())
            }
            Self::File { context, name, inode } => {
                append(name, inode.member.clone(), &mut context.content(inode))
            }
            Self::Directory { context, path: directory } => {
                let mut first_names = HashMap::new();
                context.tree.beneath(directory).try_for_each(|(path, inode)| {
                    let (name, mut member) = (relative(path, directory), inode.member.clone());
                    let first = *first_names.entry(inode.position).or_insert(name);
                    if first != name && member.kind != Kind::Directory {
                        member.kind = Kind::HardLink(first.into());
                    }
                    append(name, member, &mut context.content(inode))
                })
            }
            Self::Archive(content) => {
                let mut archive = Reader::new(decompressed(content)?);
                while let Some((name, member)) = archive.next_member()? {
                    let named = |error: io::Error| {
                        io::Error::new(error.kind(), format!("{}: {error}", shown(&name)))
                    };
                    append(&name, member, &mut archive).map_err(named)?;
                }
                Ok(())
            }
        }
    }
}

fn relative<'a>(path: &'a [u8], directory: &[u8]) -> &'a [u8] {
    if directory.is_empty() { path } else { &path[directory.len() + 1..] }
}

/// What cannot be decompressed counts as one, so that it is refused and not copied as it is.
fn is_archive(content: &Slice) -> bool {
    decompressed(content)
        .map_or(true, |plain| matches!(Reader::new(plain).next_member(), Ok(Some(_))))
}
