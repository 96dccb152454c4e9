//! Files, as the agent sees them.

use serde::{Deserialize, Serialize};

/// A path, and the user on whose behalf it is named. Relative paths and `~` start at that user's
/// home, and that user owns whatever is made. Permissions are not checked: the caller holds a key
/// to the whole sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub path: String,
    pub user: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Absolute. Bytes that are not UTF-8 become U+FFFD.
    pub path: String,
    pub kind: EntryKind,
    pub size: u64,
    /// The permission bits alone.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified_unix_nanos: i64,
    /// The inode's change time, which a program cannot set back.
    pub changed_unix_nanos: i64,
    pub link_target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    Other,
}

/// Where an imported archive goes. Paths are absolute. An owner is a user with an optional
/// `:group`; without one, the archive decides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// The archive becomes the whole of an empty disk, beneath whatever the agent has mounted.
    Root,
    /// Into a directory, which is made if it is missing.
    Directory { path: String, owner: Option<String> },
    /// For an archive of one member: inside this path if it is a directory, and else at it.
    File { path: String, owner: Option<String> },
}
