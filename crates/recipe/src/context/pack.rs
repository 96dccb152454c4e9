//! Packs a folder on the user's machine as a build context.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use warren_model::Result;

use super::pattern::{Pattern, WILDCARDS};
use crate::streams::about;
use warren_protocol::archive::{Kind, Member, Writer, clean, join, split};

struct Rule {
    pattern: Pattern,
    /// For a rule that starts with `!`, the text before its first wildcard.
    exception: Option<Vec<u8>>,
}

/// Writes `folder` as a tar archive, without what its `.dockerignore` excludes. Links are stored,
/// never followed; devices, FIFOs and sockets are left out. It blocks.
pub fn pack_context(folder: &Path, out: impl Write) -> Result<()> {
    let rules = rules(&folder.join(".dockerignore"))?;
    let mut archive = Writer::new(out);
    let mut pending = vec![(Vec::new(), folder.join("."))];
    // Excluded directories, held back until something in them turns out to be included.
    let mut held: Vec<(Vec<u8>, Member)> = Vec::new();
    while let Some((name, file)) = pending.pop() {
        let mut visit = || {
            let excluded = is_excluded(&rules, &name);
            let inside = &[&name[..], b"/"].concat();
            let mut exceptions = rules.iter().filter_map(|rule| rule.exception.as_ref());
            if excluded
                && !exceptions.any(|start| start.starts_with(inside) || inside.starts_with(start))
            {
                return Ok(());
            }
            let Some(member) = describe(&file)? else { return Ok(()) };
            held.retain(|(directory, _)| name.starts_with(&[directory, &b"/"[..]].concat()));
            if member.kind == Kind::Directory {
                let mut children = fs::read_dir(&file)?.collect::<io::Result<Vec<_>>>()?;
                children.sort_by_key(fs::DirEntry::file_name);
                pending.extend(
                    children
                        .iter()
                        .rev()
                        .map(|it| (join(&name, it.file_name().as_bytes()), it.path())),
                );
            }
            if excluded {
                held.push((name.clone(), member));
                return Ok(());
            }
            for (directory, member) in held.drain(..) {
                archive.append(&directory, &member, io::empty())?;
            }
            match member.kind {
                Kind::File { .. } => archive.append(&name, &member, File::open(&file)?),
                _ => archive.append(&name, &member, io::empty()),
            }
        };
        visit().map_err(about(file.display()))?;
    }
    archive.finish().map(drop).map_err(about("the build context"))
}

fn describe(file: &Path) -> io::Result<Option<Member>> {
    let metadata = file.symlink_metadata()?;
    let kind = match metadata.file_type() {
        kind if kind.is_file() => Kind::File { size: metadata.len() },
        kind if kind.is_dir() => Kind::Directory,
        kind if kind.is_symlink() => {
            Kind::Symlink(fs::read_link(file)?.into_os_string().into_vec())
        }
        _ => return Ok(None),
    };
    let modified = metadata.mtime().try_into().unwrap_or(0);
    Ok(Some(Member { modified, ..Member::new(kind, metadata.mode() & 0o7777) }))
}

fn rules(file: &Path) -> Result<Vec<Rule>> {
    let text = match fs::read_to_string(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        text => text.map_err(about(file.display()))?,
    };
    let lines = text
        .trim_start_matches('\u{feff}')
        .split(['\r', '\n'])
        .filter(|line| !line.starts_with('#'));
    let rule = |line: &str| {
        let exception = line.strip_prefix('!').map(str::trim);
        let start = |text: &str| clean(text.split(WILDCARDS).next().unwrap_or_default().as_bytes());
        Ok(Rule {
            pattern: Pattern::new(exception.unwrap_or(line))?,
            exception: exception.map(start),
        })
    };
    lines.map(str::trim).filter(|line| !line.is_empty()).map(rule).collect()
}

/// The last rule that matches the path, or a directory above it, decides.
fn is_excluded(rules: &[Rule], path: &[u8]) -> bool {
    let paths = || {
        std::iter::successors(Some(path), |path| Some(split(path).0))
            .take_while(|it| !it.is_empty())
    };
    let last = rules.iter().rfind(|rule| paths().any(|path| rule.pattern.matches(path)));
    last.is_some_and(|rule| rule.exception.is_none())
}
