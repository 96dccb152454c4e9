//! An in-memory index of the files that unpacking archives would create. No path in it is ever
//! passed to the host's file system.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use warren_protocol::archive::{Kind, Member, join, resolve, shown, split};

/// Room for about 400,000 files. Replaced and deleted ones count too, which also bounds the time.
const MAX_BYTES: usize = 128 << 20;
/// What a name costs beyond its text: its inode, its share of the map, and its place in a plan.
const NAME_BYTES: usize = 256;

/// Where a member's content starts: which archive, and how far into it.
pub(crate) type Position = (usize, u64);

/// Hard links to the same file share one `Inode`.
pub(crate) struct Inode {
    pub member: Member,
    pub position: Position,
}

struct Name {
    inode: Arc<Inode>,
    /// The last archive that wrote this name or one beneath it.
    archive: usize,
}

pub(crate) struct Tree {
    names: BTreeMap<Vec<u8>, Name>,
    implied_directory: Arc<Inode>,
    bytes: usize,
}

impl Tree {
    pub(crate) fn new() -> Self {
        let inode =
            Arc::new(Inode { member: Member::new(Kind::Directory, 0o755), position: (0, 0) });
        let names = BTreeMap::from([(Vec::new(), Name { inode: inode.clone(), archive: 0 })]);
        Self { names, implied_directory: inode, bytes: 0 }
    }

    pub(crate) fn get(&self, path: &[u8]) -> Option<&Arc<Inode>> {
        self.names.get(path).map(|name| &name.inode)
    }

    /// Everything under a directory, parents first.
    pub(crate) fn beneath(
        &self,
        path: &[u8],
    ) -> impl Iterator<Item = (&[u8], &Arc<Inode>)> + use<'_> {
        let prefix = if path.is_empty() { Vec::new() } else { [path, b"/"].concat() };
        (self.names.range(prefix.clone()..))
            .take_while(move |(path, _)| path.starts_with(&prefix))
            .filter(|(path, _)| !path.is_empty())
            .map(|(path, name)| (&path[..], &name.inode))
    }

    pub(crate) fn resolve(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        resolve(path, |path| match &self.get(path)?.member.kind {
            Kind::Symlink(target) => Some(target.clone()),
            _ => None,
        })
    }

    /// Follows every link but a final one.
    pub(crate) fn locate(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        let (parent, name) = split(path);
        Ok(join(&self.resolve(parent)?, name))
    }

    /// Directories merge; anything else replaces what was there.
    pub(crate) fn insert(
        &mut self,
        path: &[u8],
        member: Member,
        position: Position,
    ) -> io::Result<()> {
        let (path, archive) = (self.locate(path)?, position.0);
        let xattrs = member.xattrs.iter().map(|(name, value)| name.len() + value.len() + 96);
        let link = if let Kind::Symlink(target) = &member.kind { target.len() } else { 0 };
        self.charge(path.len() + link + xattrs.sum::<usize>())?;
        let is_directory = member.kind == Kind::Directory;
        let inode = match &member.kind {
            Kind::HardLink(target) => {
                let found = self.get(&self.locate(target)?).cloned();
                found.filter(|inode| inode.member.kind != Kind::Directory).ok_or_else(|| {
                    let (path, target) = (shown(&path), shown(target));
                    io::Error::other(format!("{path} is a hard link to {target}, which is no file"))
                })?
            }
            _ => Arc::new(Inode { member, position }),
        };
        if !is_directory {
            if path.is_empty() {
                return Err(io::Error::other("the root is not a directory"));
            }
            self.remove_beneath(&path, usize::MAX)?;
        }
        self.touch_parents(&path, archive)?;
        self.names.insert(path, Name { inode, archive });
        Ok(())
    }

    /// Removes `path` and all beneath it, except what `archive` or a later one wrote.
    pub(crate) fn remove(&mut self, path: &[u8], archive: usize) -> io::Result<()> {
        self.remove_beneath(path, archive)?;
        if self.names.get(path).is_some_and(|name| name.archive < archive) {
            self.names.remove(path);
        }
        Ok(())
    }

    pub(crate) fn remove_beneath(&mut self, path: &[u8], archive: usize) -> io::Result<()> {
        // Charge a byte for each name scanned, or repeated whiteouts would take unbounded time.
        self.spend(self.beneath(path).count())?;
        let old = |path: &&[u8]| self.names.get(*path).is_some_and(|name| name.archive < archive);
        let doomed: Vec<_> =
            self.beneath(path).map(|(path, _)| path).filter(old).map(Vec::from).collect();
        for path in doomed {
            self.names.remove(&path);
        }
        Ok(())
    }

    fn touch_parents(&mut self, mut path: &[u8], archive: usize) -> io::Result<()> {
        while !path.is_empty() {
            path = split(path).0;
            match self.names.get_mut(path) {
                Some(name) if name.inode.member.kind != Kind::Directory => {
                    let path = shown(path);
                    return Err(io::Error::other(format!(
                        "{path} has members, but is no directory"
                    )));
                }
                Some(name) if name.archive == archive => break,
                Some(name) => name.archive = archive,
                None => {
                    self.charge(path.len())?;
                    let inode = self.implied_directory.clone();
                    self.names.insert(path.into(), Name { inode, archive });
                }
            }
        }
        Ok(())
    }

    fn charge(&mut self, bytes: usize) -> io::Result<()> {
        self.spend(NAME_BYTES + bytes)
    }

    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            let message = "it has too many files; the limit is about 400,000";
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        Ok(())
    }
}
