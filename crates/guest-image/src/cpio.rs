//! Writes the "newc" cpio archives that Linux unpacks as its initramfs.
//!
//! Everything belongs to root and has no date, so equal contents give equal bytes.

const DIRECTORY: usize = 0o040_000;
const CHARACTER_DEVICE: usize = 0o020_000;
const REGULAR_FILE: usize = 0o100_000;

#[derive(Default)]
pub(crate) struct Archive {
    bytes: Vec<u8>,
    entries: usize,
}

impl Archive {
    pub(crate) fn directory(&mut self, path: &str) {
        self.entry(path, DIRECTORY | 0o755, (0, 0), &[]);
    }

    pub(crate) fn character_device(&mut self, path: &str, major: usize, minor: usize) {
        self.entry(path, CHARACTER_DEVICE | 0o600, (major, minor), &[]);
    }

    pub(crate) fn file(&mut self, path: &str, permissions: usize, content: &[u8]) {
        self.entry(path, REGULAR_FILE | permissions, (0, 0), content);
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.entry("TRAILER!!!", 0, (0, 0), &[]);
        self.bytes
    }

    fn entry(&mut self, path: &str, mode: usize, (major, minor): (usize, usize), content: &[u8]) {
        self.entries += 1;
        let name = format!("{}\0", path.trim_start_matches('/'));
        // Inode, mode, uid, gid, link count, mtime, size, device (major, minor), rdev (major,
        // minor), name length, and an unused checksum.
        let fields =
            [self.entries, mode, 0, 0, 1, 0, content.len(), 0, 0, major, minor, name.len(), 0];
        self.bytes.extend(b"070701");
        self.bytes.extend(fields.iter().flat_map(|field| format!("{field:08x}").into_bytes()));
        for part in [name.as_bytes(), content] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }
}
