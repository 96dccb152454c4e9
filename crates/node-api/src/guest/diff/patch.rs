//! Writes differences in git's patch format, which has files and links but no folders or owners.

use std::io::Write;
use std::path::Component;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use similar::{Algorithm, ChangeTag, capture_diff_slices_deadline, group_diff_ops};
use warren_model::limits::{PATCH_BYTES, PATCHED_FILE_BYTES};
use warren_model::{Code, Result};
use warren_protocol::{Entry, EntryKind};

use super::differences::{Difference, Differences};
use super::side::Side;

const LINK: &str = "120000";
const CONTEXT_LINES: usize = 3;
/// After this long on one file, its hunks are still right but may not be the shortest.
const SEARCH_TIME: Duration = Duration::from_secs(2);
/// A file with more is treated as binary, since comparing takes memory for each line.
const TEXT_LINES: usize = 1 << 20;
const BINARY_LINE_BYTES: usize = 52;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

#[derive(Clone, Copy, PartialEq)]
pub enum Binaries {
    Included,
    /// For people to read. Files that are too large are only named too.
    OnlyNamed,
}

/// A file or a link, as git sees it.
#[derive(PartialEq)]
struct Blob {
    mode: &'static str,
    /// `None` if it is too large.
    content: Option<Vec<u8>>,
}

pub(super) async fn write(mut differences: Differences, binaries: Binaries) -> Result<Vec<u8>> {
    let mut patch = Vec::new();
    while let Some(difference) = differences.next().await? {
        let (entry, old, new) = match &difference {
            Difference::Added(new) => (new, None, Some(new)),
            Difference::Changed(old, new) => (new, Some(old), Some(new)),
            Difference::Removed(old) => (old, Some(old), None),
        };
        let path = differences.relative(entry);
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Code::GuestError.because("the sandbox listed a file outside of `path`"));
        }
        let path = path.to_string_lossy().into_owned();
        let (old, new) =
            tokio::try_join!(blob(&differences.before, old), blob(&differences.after, new))?;
        let is_too_large = old.iter().chain(&new).any(|blob| blob.content.is_none());
        if is_too_large && binaries == Binaries::Included {
            return Err(Code::TooLarge.because(format!(
                "{path:?} is over {} MiB, which is too large for a patch; `exclude` it",
                PATCHED_FILE_BYTES >> 20
            )));
        }
        let describing = move || describe(&path, old.as_ref(), new.as_ref(), binaries);
        let described = tokio::task::spawn_blocking(describing).await;
        patch.extend(described.map_err(|error| Code::Internal.because(error))?);
        if patch.len() > PATCH_BYTES {
            return Err(Code::TooLarge.because(format!(
                "the patch is over {} MiB; narrow it with `path` or `exclude`",
                PATCH_BYTES >> 20
            )));
        }
    }
    Ok(patch)
}

async fn blob(side: &Side, entry: Option<&Entry>) -> Result<Option<Blob>> {
    let Some(entry) = entry else { return Ok(None) };
    let unreadable = |error: warren_model::Error| match error.code {
        Code::FileNotFound => Code::FileConflict.because(format!(
            "{:?} was removed just now, or has a name that is not UTF-8; `exclude` it",
            entry.path
        )),
        _ => error,
    };
    Ok(match entry.kind {
        EntryKind::File => Some(Blob {
            mode: if entry.mode & 0o100 == 0 { "100644" } else { "100755" },
            content: side.read(entry, PATCHED_FILE_BYTES).await.map_err(unreadable)?,
        }),
        EntryKind::Symlink => {
            Some(Blob { mode: LINK, content: entry.link_target.clone().map(String::into_bytes) })
        }
        EntryKind::Directory | EntryKind::Other => None,
    })
}

/// One file's part of a patch.
fn describe(path: &str, old: Option<&Blob>, new: Option<&Blob>, binaries: Binaries) -> Vec<u8> {
    if old == new && new.is_none_or(|blob| blob.content.is_some()) {
        return Vec::new();
    }
    let (from, to) = (quoted("a", path), quoted("b", path));
    let mut out = format!("diff --git {from} {to}\n");
    let (from, to) = match (old, new) {
        (Some(was), Some(is)) if (was.mode == LINK) != (is.mode == LINK) => {
            return [describe(path, old, None, binaries), describe(path, None, new, binaries)]
                .concat();
        }
        (Some(old), Some(new)) => {
            if old.mode != new.mode {
                out += &format!("old mode {}\nnew mode {}\n", old.mode, new.mode);
            }
            (from, to)
        }
        (Some(Blob { mode, .. }), None) => {
            out += &format!("deleted file mode {mode}\n");
            (from, "/dev/null".into())
        }
        (None, _) => {
            out += &format!("new file mode {}\n", new.map_or("", |blob| blob.mode));
            ("/dev/null".into(), to)
        }
    };
    let contents = [old, new].map(|blob| blob.map_or(Some(&[][..]), |it| it.content.as_deref()));
    let body = match contents {
        [Some(was), Some(is)] if was == is => Vec::new(),
        [Some(was), Some(is)] if is_text(was) && is_text(is) => {
            out += &format!("--- {from}\n+++ {to}\n");
            hunks(was, is)
        }
        [Some(was), Some(is)] if binaries == Binaries::Included => {
            let (was_id, id) = (object_id(old.map(|_| was)), object_id(new.map(|_| is)));
            out += &format!("index {was_id}..{id}\nGIT binary patch\n");
            literal(is)
        }
        _ => format!("Binary files {from} and {to} differ\n").into_bytes(),
    };
    [out.into_bytes(), body].concat()
}

fn is_text(content: &[u8]) -> bool {
    !content.contains(&0) && lines(content).nth(TEXT_LINES).is_none()
}

fn lines(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    content.split_inclusive(|byte| *byte == b'\n')
}

/// The library's own writer also ends lines at a lone carriage return, which git does not.
fn hunks(old: &[u8], new: &[u8]) -> Vec<u8> {
    let (old, new) = (Vec::from_iter(lines(old)), Vec::from_iter(lines(new)));
    let deadline = Some(Instant::now() + SEARCH_TIME);
    let edits = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    let (mut out, mut reached, mut growth) = (Vec::new(), 0, 0);
    for hunk in group_diff_ops(edits, CONTEXT_LINES) {
        let lengths = hunk.iter().map(|edit| (edit.old_range().len(), edit.new_range().len()));
        let (removed, added) = lengths.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let first = hunk.iter().map(|edit| edit.old_range()).find(|range| !range.is_empty());
        let start = first.map_or(reached, |range| range.start);
        // An empty range is named by the line before it.
        let range = |start: usize, length| format!("{},{length}", start + usize::from(length > 0));
        let (was, is) = (range(start, removed), range(start.saturating_add_signed(growth), added));
        out.extend(format!("@@ -{was} +{is} @@\n").bytes());
        (reached, growth) = (start + removed, growth + added.cast_signed() - removed.cast_signed());
        for change in hunk.iter().flat_map(|edit| edit.iter_changes(&old, &new)) {
            out.push(match change.tag() {
                ChangeTag::Equal => b' ',
                ChangeTag::Delete => b'-',
                ChangeTag::Insert => b'+',
            });
            out.extend(change.value());
            if !change.value().ends_with(b"\n") {
                out.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }
    out
}

/// git applies a binary patch only if it names the blobs on both sides.
fn object_id(content: Option<&[u8]>) -> String {
    let Some(content) = content else { return "0".repeat(40) };
    let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {}\0", content.len()).as_bytes());
    hash.update(content);
    hex::encode(hash.finish())
}

/// The whole content, deflated, in lines of base 85 that each begin with a letter for their length.
fn literal(content: &[u8]) -> Vec<u8> {
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::fast());
    // Writing to memory cannot fail.
    let deflated = deflater.write_all(content).and_then(|()| deflater.finish()).unwrap_or_default();
    let mut out = format!("literal {}\n", content.len()).into_bytes();
    for line in deflated.chunks(BINARY_LINE_BYTES) {
        out.push(BASE85[9 + line.len()]);
        for group in line.chunks(4) {
            let number = u32::from_be_bytes(std::array::from_fn(|at| *group.get(at).unwrap_or(&0)));
            out.extend(
                (0..5).rev().map(|place| BASE85[(number / 85_u32.pow(place) % 85) as usize]),
            );
        }
        out.push(b'\n');
    }
    out.push(b'\n');
    out
}

/// Quotes as git does, so that no name can pass for a line of the patch.
fn quoted(side: &str, path: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\".contains(&byte);
    if path.bytes().all(is_plain) {
        return format!("{side}/{path}");
    }
    let escaped = path.bytes().map(|byte| match byte {
        _ if is_plain(byte) || byte == b' ' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{side}/{}\"", String::from_iter(escaped))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn content() -> impl Strategy<Value = Option<Vec<u8>>> {
        let pieces = vec!["a\n", "b\n", "c\n", "c\n", "\n", "d", "\r", "e\r\n", "--- a\n", "é"];
        let text = prop::collection::vec(prop::sample::select(pieces), 0..60);
        let text = text.prop_map(|pieces| pieces.concat().into_bytes());
        let binary = prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 0..300);
        prop::option::weighted(0.9, prop_oneof![4 => text, 1 => binary])
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), cases: 200, ..Default::default() })]

        #[test]
        fn git_turns_the_old_file_into_the_new(
            old in content(),
            new in content(),
            name in prop::sample::select(vec!["plain", "two words", "new\nline \"é\\"]),
        ) {
            prop_assume!(old != new);
            let folder = tempfile::tempdir().unwrap();
            let (file, patch) = (folder.path().join(name), folder.path().join("patch"));
            old.iter().for_each(|old| std::fs::write(&file, old).unwrap());
            let [was, is] = [old, new.clone()].map(|it| Some(Blob { mode: "100644", content: Some(it?) }));
            std::fs::write(&patch, describe(name, was.as_ref(), is.as_ref(), Binaries::Included)).unwrap();
            let git = Command::new("git").args(["apply", "patch"]).current_dir(&folder).output().unwrap();
            prop_assert!(git.status.success(), "{}", String::from_utf8_lossy(&git.stderr));
            prop_assert_eq!(std::fs::read(file).ok(), new);
        }
    }
}
