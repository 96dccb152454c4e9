//! Paginates a directory's names, in sorted order.
//!
//! Sorting needs the whole directory, so the names after a page are cached for the next one. A
//! first page always rereads the directory, so no listing sees names older than its own start.

use std::collections::BinaryHeap;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use parking_lot::Mutex;

const KEPT_DIRECTORIES: usize = 2;
/// The cache's limit for one directory: about 100,000 names. A larger one is read once per part.
const KEPT_BYTES: usize = 12 << 20;

/// A name as sent (lossy UTF-8, which sets the order), and as it is on disk.
type Name = (String, OsString);

struct Sorted {
    /// The directory's device and inode.
    directory: (u64, u64),
    /// The cursor: `names` holds only names that sort after it.
    after: Option<String>,
    names: Vec<Name>,
    reaches_end: bool,
}

/// The cached directories, the most recently used last.
#[derive(Default)]
pub struct Listings(Mutex<Vec<Sorted>>);

impl Listings {
    pub(super) fn page(
        &self,
        directory: &Path,
        after: Option<&str>,
        limit: usize,
    ) -> io::Result<Vec<OsString>> {
        let id = fs::metadata(directory).map(|found| (found.dev(), found.ino()))?;
        let kept = self.0.lock().extract_if(.., |sorted| sorted.directory == id).last();
        let sorted = match kept.filter(|sorted| after.is_some() && sorted.covers(after, limit)) {
            Some(sorted) => sorted,
            None => Sorted::read(directory, id, after, limit)?,
        };
        let rest = sorted.rest(after);
        let page = rest.iter().take(limit).map(|(_, name)| name.clone()).collect();
        if rest.len() >= limit {
            let mut all = self.0.lock();
            all.push(sorted);
            let surplus = all.len().saturating_sub(KEPT_DIRECTORIES);
            all.drain(..surplus);
        }
        Ok(page)
    }
}

impl Sorted {
    fn read(
        path: &Path,
        directory: (u64, u64),
        after: Option<&str>,
        limit: usize,
    ) -> io::Result<Self> {
        let size = |(sent, name): &Name| size_of::<Name>() + sent.len() + name.len();
        let (mut first, mut bytes, mut least_dropped) = (BinaryHeap::new(), 0, None::<Name>);
        for child in fs::read_dir(path)? {
            let name = child?.file_name();
            let name = (name.to_string_lossy().into_owned(), name);
            let is_later = after.is_none_or(|after| name.0.as_str() > after);
            if is_later && least_dropped.as_ref().is_none_or(|dropped| name < *dropped) {
                bytes += size(&name);
                first.push(name);
            }
            while bytes > KEPT_BYTES && first.len() > limit {
                least_dropped = first.pop();
                bytes -= least_dropped.as_ref().map_or(0, size);
            }
        }
        let (after, names) = (after.map(str::to_owned), first.into_sorted_vec());
        Ok(Self { directory, after, names, reaches_end: least_dropped.is_none() })
    }

    fn rest(&self, after: Option<&str>) -> &[Name] {
        &self.names[self.names.partition_point(|(sent, _)| Some(sent.as_str()) <= after)..]
    }

    fn covers(&self, after: Option<&str>, limit: usize) -> bool {
        self.after.as_deref() <= after && (self.reaches_end || self.rest(after).len() >= limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_pages_follow_in_order_of_name_without_reading_the_directory_again() {
        let (root, listings) = (tempfile::tempdir().unwrap(), Listings::default());
        let add = |name| fs::write(root.path().join(name), "").unwrap();
        let page = |after| listings.page(root.path(), after, 2).unwrap();
        ["d", "b", "e", "a", "c"].into_iter().for_each(add);
        assert_eq!(page(None), ["a", "b"]);
        add("bb");
        assert_eq!(page(Some("b")), ["c", "d"]);

        assert_eq!(page(None), ["a", "b"]);
        assert_eq!(page(Some("b")), ["bb", "c"]);
        assert_eq!(page(Some("d")), ["e"]);
        assert!(listings.0.lock().is_empty());
    }
}
