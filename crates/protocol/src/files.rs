//! Files, as the agent sees them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A path, and the user on whose behalf it is named. Relative paths and `~` start at that user's
/// home, and that user owns whatever is made. Permissions are not checked: the caller holds a key
/// to the whole sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserPath {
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

/// A file's full metadata, which takes several system calls to collect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Details {
    pub entry: Entry,
    /// The owner and group are names, or numeric ids if they have no name.
    pub owner: String,
    pub group: String,
    /// For a symlink: the fully resolved target, if it exists.
    pub target: Option<Entry>,
    /// The `user.` xattrs whose values are UTF-8, by full name.
    pub attributes: BTreeMap<String, String>,
}

/// Extended attributes that replace all those whose names start with `prefix`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub prefix: String,
    /// Keyed by name, without the prefix.
    pub values: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub directory: UserPath,
    pub recursive: bool,
    /// Whether changes come with their file's details.
    pub detailed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// Relative to the watched directory.
    pub path: String,
    pub kind: ChangeKind,
    /// The file's details when the change is reported, if it still exists.
    pub details: Option<Details>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// Created, or moved here.
    Created,
    Written,
    Removed,
    MovedAway,
    /// The file's mode, owner, times or xattrs changed.
    #[serde(rename = "described")]
    MetadataChanged,
}

/// Where an imported archive goes. Paths are absolute. An owner is a user with an optional
/// `:group`; without one, the archive decides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImportTarget {
    /// The archive becomes the whole of an empty disk, beneath whatever the agent has mounted.
    Root,
    /// Into a directory, which is made if it is missing.
    Directory { path: String, owner: Option<String> },
    /// For an archive of one member: it goes inside this path if that is a directory, else at it.
    File { path: String, owner: Option<String> },
}
