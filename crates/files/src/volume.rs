//! What differs in a process whose root is a volume. It has one account and no `/proc`, and its
//! writes are counted.

use std::fs::Metadata;
use std::io::{Result, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

/// What a name counts for, besides its file's length.
pub const NAME_BYTES: u64 = 4096;
/// A volume stores no owners. The API shows the ids of `base`'s user.
pub const SHOWN_ID: u32 = 1000;

type Admit = Box<dyn Fn(u64) -> Result<()> + Send + Sync>;

static ADMIT: OnceLock<Admit> = OnceLock::new();

/// Marks this process as a volume's. `admit` is asked before that many more bytes are stored.
pub fn enter(admit: impl Fn(u64) -> Result<()> + Send + Sync + 'static) {
    ADMIT.get_or_init(|| Box::new(admit));
}

pub(crate) fn is_entered() -> bool {
    ADMIT.get().is_some()
}

pub(crate) fn admit(bytes: u64) -> Result<()> {
    ADMIT.get().map_or(Ok(()), |admit| admit(bytes))
}

/// The mode that a volume stores: no special bits, and none missing that its worker needs.
pub fn stored_mode(mode: u32, is_directory: bool) -> u32 {
    mode & 0o777 | if is_directory { 0o700 } else { 0o600 }
}

pub(crate) fn mode(asked: u32, is_directory: bool) -> u32 {
    if is_entered() { stored_mode(asked, is_directory) } else { asked }
}

pub(crate) fn owner(file: &Metadata) -> (u32, u32) {
    if is_entered() { (SHOWN_ID, SHOWN_ID) } else { (file.uid(), file.gid()) }
}

pub(crate) struct Counted<W>(pub W);

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        admit(bytes.len() as u64)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> Result<()> {
        self.0.flush()
    }
}
