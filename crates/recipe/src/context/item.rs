//! What one source of a `COPY` or a mount stands for, and how it is written to an archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Arc;

use warren_protocol::archive::{Kind, Member, Reader, Writer, join, shown};

use super::Ignore;
use crate::streams::{Slice, decompressed};
use crate::tree::{Inode, Tree};

pub(crate) struct Item {
    /// The path in the archive. A directory with an empty name contributes only its contents.
    pub name: Vec<u8>,
    pub content: Content,
}

pub(crate) enum Content {
    /// A file that the builder generates, such as a here-document.
    Text(Member, String),
    File(Context, Arc<Inode>),
    /// A directory, by its path in the context.
    Directory(Context, Vec<u8>),
    /// A tar archive, which contributes its members.
    Archive(Slice),
}

impl Item {
    pub(crate) fn text(name: &[u8], text: String, mode: u32) -> Self {
        let member = Member::new(Kind::File { size: text.len() as u64 }, mode);
        Self { name: name.into(), content: Content::Text(member, text) }
    }

    pub(crate) fn is_directory(&self) -> bool {
        matches!(self.content, Content::Directory(..))
    }

    /// Marks the item for unpacking, if it is a tar archive.
    pub(crate) fn unpacked(self) -> Self {
        match &self.content {
            Content::File(context, inode) if is_archive(&context.content(inode)) => {
                Self { content: Content::Archive(context.content(inode)), ..self }
            }
            _ => self,
        }
    }

    /// Appends its members, each passed through `adjust`. `ignore` applies within a directory.
    pub(crate) fn write(
        &self,
        out: &mut Writer<impl Write>,
        ignore: &Ignore,
        adjust: &dyn Fn(&mut Member),
    ) -> io::Result<()> {
        let mut append = |name: &[u8], mut member: Member, content: &mut dyn Read| {
            adjust(&mut member);
            out.append(name, &member, content)
        };
        match &self.content {
            Content::Text(member, text) => append(&self.name, member.clone(), &mut text.as_bytes()),
            Content::File(context, inode) => {
                append(&self.name, inode.member.clone(), &mut context.content(inode))
            }
            Content::Directory(context, directory) => {
                if let Some(top) = context.tree.get(directory).filter(|_| !self.name.is_empty()) {
                    // The context root's mode on the user's machine must not affect the build.
                    let mode = if directory.is_empty() { 0o755 } else { top.member.mode };
                    append(&self.name, Member { mode, ..top.member.clone() }, &mut io::empty())?;
                }
                let mut first_paths = HashMap::new();
                let name = |path| join(&self.name, relative(path, directory));
                let all = context.tree.beneath(directory);
                for (path, inode) in all.filter(|(path, _)| !ignore.excludes(&name(path))) {
                    let mut member = inode.member.clone();
                    let first = *first_paths.entry(inode.position).or_insert(path);
                    if first != path && member.kind != Kind::Directory {
                        member.kind = Kind::HardLink(name(first));
                    }
                    append(&name(path), member, &mut context.content(inode))?;
                }
                Ok(())
            }
            Content::Archive(content) => {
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

fn is_archive(content: &Slice) -> bool {
    match decompressed(content).and_then(|plain| Reader::new(plain).next_member()) {
        Ok(first) => first.is_some(),
        // An archive that needs too much memory must fail the step, not be copied as a plain file.
        Err(error) => error.kind() == io::ErrorKind::OutOfMemory,
    }
}

#[derive(Clone)]
pub(crate) struct Context {
    pub(super) file: Arc<File>,
    pub(super) tree: Arc<Tree>,
}

pub(super) fn relative<'a>(path: &'a [u8], directory: &[u8]) -> &'a [u8] {
    if directory.is_empty() { path } else { &path[directory.len() + 1..] }
}
