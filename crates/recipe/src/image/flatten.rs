//! From layers to one archive, in two passes. The first checks the layers and works out which
//! members survive; the second copies those. Only names are held in memory.
//!
//! The result has each path once, directories first, and no path that leads through a link.

use std::io::{self, Write};

use warren_model::Result;

use super::manifest::verify;
use crate::streams::{Allowance, Sha256, Slice, Watched, about, decompressed};
use crate::tree::Tree;
use warren_protocol::archive::{Kind, Member, Reader, Writer, join, shown, split};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub(super) struct Layer {
    pub content: Slice,
    /// The digest of the content once it is decompressed.
    pub diff_id: String,
}

pub(super) struct Flattened {
    layers: Vec<Layer>,
    tree: Tree,
}

impl Flattened {
    pub(super) fn plan(layers: Vec<Layer>, allowance: &mut Allowance) -> Result<Self> {
        let mut tree = Tree::new();
        for (index, layer) in layers.iter().enumerate() {
            let subject = format!("layer {}", index + 1);
            let digest = apply(&mut tree, index, layer, allowance).map_err(about(&subject))?;
            verify(&format!("the content of {subject}"), &layer.diff_id, &digest)?;
        }
        Ok(Self { layers, tree })
    }

    pub(super) fn write(&self, out: impl Write) -> io::Result<()> {
        let mut archive = Writer::new(out);
        let mut files = Vec::new();
        let root = self.tree.get(b"").map(|root| (&b""[..], root));
        for (path, inode) in root.into_iter().chain(self.tree.beneath(b"")) {
            match inode.member.kind {
                Kind::Directory => archive.append(path, &inode.member, io::empty())?,
                _ => files.push((path, inode)),
            }
        }
        files.sort_by_key(|(_, inode)| inode.position);
        let mut inodes = files.chunk_by(|a, b| a.1.position == b.1.position).peekable();
        for (index, layer) in self.layers.iter().enumerate() {
            let mut layer = Reader::new(decompressed(&layer.content)?);
            while let Some([(path, inode), links @ ..]) =
                inodes.next_if(|names| names[0].1.position.0 == index)
            {
                while layer.position() < inode.position.1 {
                    layer.next_member()?.ok_or(io::ErrorKind::UnexpectedEof)?;
                }
                archive.append(path, &inode.member, &mut layer)?;
                for (link, _) in links {
                    let member =
                        Member { kind: Kind::HardLink(path.to_vec()), ..inode.member.clone() };
                    archive.append(link, &member, io::empty())?;
                }
            }
        }
        archive.finish().map(drop)
    }
}

/// Returns the digest of the decompressed layer.
fn apply(
    tree: &mut Tree,
    index: usize,
    layer: &Layer,
    allowance: &mut Allowance,
) -> io::Result<String> {
    let mut hash = Sha256::new();
    let source = allowance.meter(decompressed(&layer.content)?);
    let mut archive = Reader::new(Watched(source, |bytes: &[u8]| hash.write_all(bytes)));
    while let Some((path, mut member)) = archive.next_member()? {
        let (parent, name) = split(&path);
        if name == OPAQUE {
            tree.remove_beneath(&tree.resolve(parent)?, index)?;
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            if matches!(hidden, b"" | b"." | b"..") {
                return Err(io::Error::other(format!(
                    "the whiteout {} names no file",
                    shown(&path)
                )));
            }
            tree.remove(&join(&tree.resolve(parent)?, hidden), index)?;
        } else {
            // These describe the machine that made the image.
            member.xattrs.retain(|(name, _)| {
                name != "security.selinux" && !name.starts_with("trusted.overlay.")
            });
            tree.insert(&path, member, (index, archive.position()))?;
        }
    }
    archive.finish()?;
    Ok(hash.finish())
}
