//! The options of the file system that holds a path.

use std::path::Path;

/// The options of the mount and of its file system, such as `noexec` and `compress=zstd:3`. The
/// path need not exist yet.
pub(super) fn options_at(path: &Path) -> Vec<String> {
    let nearest = path.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
    options_in(&std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default(), &nearest)
}

fn options_in(mountinfo: &str, path: &Path) -> Vec<String> {
    let mounts = mountinfo.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(4);
        let point = fields.next()?.replace("\\040", " ");
        let options = format!("{},{}", fields.next()?, fields.last()?);
        path.starts_with(&point).then_some((point.len(), options))
    });
    // Of mounts on the same point, this takes the last, which hides the others.
    let (_, options) = mounts.max_by_key(|(depth, _)| *depth).unwrap_or_default();
    options.split(',').map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_mount_decides() {
        let mountinfo = "1 0 8:1 / / rw - ext4 /dev/a rw\n\
                         2 1 8:2 / /my\\040data ro - xfs /dev/b ro\n\
                         3 2 8:3 / /my\\040data rw,noexec shared:1 - btrfs /dev/c compress=zstd:3";
        let options = |path| options_in(mountinfo, Path::new(path)).join(" ");
        assert_eq!(options("/my data/warren"), "rw noexec compress=zstd:3");
        assert_eq!(options("/my database"), "rw rw");
    }
}
