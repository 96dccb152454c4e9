//! Files, as the agent sees them.

use std::collections::BTreeMap;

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

/// What takes more than one system call to learn of a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Details {
    pub entry: Entry,
    /// Each is a name, or else the number.
    pub owner: String,
    pub group: String,
    /// For a link: what it leads to in the end, if anything.
    pub target: Option<Entry>,
    /// The extended attributes under `user.` that are text, by their whole names.
    pub attributes: BTreeMap<String, String>,
}

/// Extended attributes that take the place of all whose names start with `prefix`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub prefix: String,
    /// By the rest of their names.
    pub values: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub directory: Place,
    pub recursive: bool,
    /// Whether changes come with their file's details.
    pub detailed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// From the watched directory.
    pub path: String,
    pub kind: ChangeKind,
    /// As the file is when the change is reported, if it is still there.
    pub details: Option<Details>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// Also by a move.
    Created,
    Written,
    Removed,
    MovedAway,
    /// Its mode, owner, times or attributes.
    Described,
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
