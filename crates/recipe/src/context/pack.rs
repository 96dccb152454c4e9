//! Packs a folder on the user's machine as a build context.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use warren_model::Result;
use warren_protocol::archive::{Kind, Member, Writer, join};

use super::Ignore;
use crate::decode_text;
use crate::streams::{about, invalid};

/// Writes `folder` as a tar archive, without what its `.dockerignore` excludes. Links are stored,
/// never followed; devices, FIFOs and sockets are left out. It blocks.
pub fn pack_context(folder: &Path, dockerfile: Option<&Path>, out: impl Write) -> Result<()> {
    let rules = rules(folder, dockerfile)?;
    let mut archive = Writer::new(out);
    let mut pending = vec![(Vec::new(), folder.join("."))];
    // Excluded directories, held back until something in them turns out to be included.
    let mut held: Vec<(Vec<u8>, Member)> = Vec::new();
    while let Some((name, file)) = pending.pop() {
        let mut visit = || {
            let excluded = rules.excludes(&name);
            if excluded && !rules.may_include_beneath(&name) {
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

/// A Dockerfile's own list, such as `Dockerfile.dockerignore`, takes the place of the folder's.
fn rules(folder: &Path, dockerfile: Option<&Path>) -> Result<Ignore> {
    let own = dockerfile.map(|file| file.with_added_extension("dockerignore"));
    for file in own.into_iter().chain([folder.join(".dockerignore")]) {
        match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            bytes => {
                let not_text =
                    |line| invalid(format!("line {line} is not text; save the file as UTF-8"));
                let text = decode_text(&bytes.map_err(about(file.display()))?).map_err(not_text);
                let rules = text.and_then(|text| Ignore::from_file(&text));
                return rules.map_err(|error| invalid(format!("{}: {error}", file.display())));
            }
        }
    }
    Ok(Ignore::default())
}
