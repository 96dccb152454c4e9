//! Requests and replies.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    Activity, Attributes, Change, CommandInfo, CommandSpec, Details, Entry, Exit, ImportTarget,
    Mount, Outcome, Stream, TerminalSize, UserPath, Watch,
};

/// Unless it says otherwise, a request is answered with [`Reply::Done`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with [`Reply::Status`].
    Status,
    /// Answered with [`Reply::Activity`]. With `flush`, it flushes the disk if nothing else can
    /// show whether a process has written to a mapped file.
    Activity {
        flush: bool,
    },
    /// Freezes the workload and flushes the file system and any volumes, within `limit_ms`. After a timeout the
    /// workload may be partly frozen. New commands wait until it is thawed.
    Freeze {
        limit_ms: u64,
        /// Stops the workload without making any of its system calls fail with `EINTR`. The flush
        /// then comes first, so the very last writes may be only in memory.
        #[serde(default)]
        unnoticed: bool,
    },
    /// Sets the clock, which stood still during a capture, and lets the workload run.
    Thaw {
        unix_nanos: u64,
    },
    /// The first request after a launch.
    Wake(Wake),
    /// Runs a warm-up command, to fault in the pages that a real one will need. Like `Start` with
    /// `follow`, but unlisted and outside the workload, so it runs even while that is frozen.
    Rehearse(CommandSpec),
    /// Like `Rehearse`, but the program can only read files, so it changes nothing in the guest.
    RehearseConfined(CommandSpec),
    /// Makes the guest's programs trust a certificate authority, given as PEM. Sent once after a
    /// boot, unless the disk is only to be read, so the agent also writes its other files then. A
    /// file that cannot be written is skipped, so that a full disk still boots.
    Trust {
        certificate: String,
        /// The line for `ssh_known_hosts` that trusts the gateway.
        #[serde(default)]
        known_host: Option<String>,
    },

    /// Blocks all writes to the root disk, and answers with [`Reply::Free`] for each large unused
    /// range, then [`Reply::Done`]. The host may erase those ranges until it closes the connection.
    Trim,

    /// Answered with [`Reply::Command`]. With `follow`, the exchange goes on as for `Attach`, and
    /// the command is lossless for as long as this connection lasts.
    Start {
        spec: CommandSpec,
        follow: bool,
    },
    /// Answered with [`Reply::Command`], then [`Reply::Output`] and [`Reply::Gap`] for all output
    /// after `offset`, then [`Reply::Exit`].
    Attach {
        id: String,
        offset: u64,
    },
    /// Answered with a [`Reply::Command`] for each known command, oldest first, then
    /// [`Reply::Done`].
    Commands,
    /// Answered with [`Reply::Command`].
    Command {
        id: String,
    },
    /// Answered with [`Reply::Outcome`], once the command has ended.
    Outcome {
        id: String,
    },
    /// Like `Command`, for the running command that has this process id.
    Process {
        pid: u32,
    },
    /// Answered with [`Reply::Ready`]. The host then sends a run of data frames, and
    /// [`Reply::Done`] follows once the command has taken them.
    Stdin {
        id: String,
        close: bool,
    },
    /// Signals the command's process group. `SIGKILL` ends all its descendants.
    Signal {
        id: String,
        signal: i32,
    },
    Resize {
        id: String,
        size: TerminalSize,
    },

    /// Answered with [`Reply::Entry`], which describes the file that links lead to, then a run of
    /// data frames.
    Read {
        file: UserPath,
        offset: u64,
        length: Option<u64>,
    },
    /// Answered with [`Reply::Ready`]. The host then sends a run of data frames, and
    /// [`Reply::Entry`] follows. Missing parents are made. A regular file is replaced only once
    /// the whole run has arrived, and keeps its owner and, unless `mode` is given, its mode.
    Write {
        file: UserPath,
        mode: Option<u32>,
    },
    /// Like `Write`, but fails with [`FailureKind::Changed`] unless the file that it would replace
    /// has this digest.
    Replace {
        file: UserPath,
        mode: Option<u32>,
        sha256: [u8; 32],
    },
    /// Like `Write`, but in place, as most programs write: watchers see no temporary name, and an
    /// interrupted run leaves a partial file. `file.user` becomes the owner.
    Overwrite {
        file: UserPath,
        attributes: Attributes,
    },
    /// Answered with [`Reply::Details`], then [`Reply::Done`]: of the file itself at depth 0, and
    /// else of all that is up to `depth` levels beneath it, depth first and in order of name.
    Describe {
        file: UserPath,
        depth: u32,
    },
    /// Answered with [`Reply::Ready`], then a [`Reply::Change`] per change until the host hangs up.
    Watch(Watch),
    /// Keeps a watch's changes until they are asked for. The host chooses the id.
    AddWatcher {
        id: String,
        watch: Watch,
    },
    /// Answered with a [`Reply::Change`] per change since the last call, then [`Reply::Done`].
    Changes {
        id: String,
    },
    RemoveWatcher {
        id: String,
    },
    /// Answered with [`Reply::Entry`]. A final link is described, not followed.
    Stat {
        file: UserPath,
    },
    /// Answered with up to `limit` [`Reply::Entry`] named later than `after`, in order of name,
    /// then [`Reply::Done`].
    List {
        directory: UserPath,
        after: Option<String>,
        limit: u32,
    },
    /// Answered with a [`Reply::Entry`] for `root` and all beneath it on the same file system,
    /// then [`Reply::Done`]. The order is that of `Path`'s `Ord` over the paths as sent.
    Walk {
        root: UserPath,
    },
    /// Makes parents too, and accepts an existing directory. Answered with [`Reply::Entry`].
    MakeDirectory {
        directory: UserPath,
    },
    /// Answered with [`Reply::Entry`].
    SetMode {
        file: UserPath,
        mode: u32,
    },
    /// Answered with [`Reply::Entry`].
    Move {
        from: UserPath,
        to: String,
    },
    Remove {
        file: UserPath,
        recursive: bool,
    },
    /// Answered with [`Reply::Entry`], then a tar archive of the directory's contents as a run of
    /// data frames.
    Pack {
        directory: UserPath,
    },
    /// As `Write`, for a tar archive, plain or gzipped, to unpack into the directory.
    Unpack {
        directory: UserPath,
    },
    /// As `Unpack`, for a plain archive, keeping its owners, special bits, devices and xattrs.
    Import {
        placement: ImportTarget,
    },
    /// Like `Pack`, with the metadata that `Import` keeps. Archives the target of `path` under that
    /// name, or nothing if it is missing. It first undoes `Mount`, so that a cache holds nothing of
    /// what was mounted inside it.
    Export {
        path: String,
    },
    /// Mounts file systems for a build's step, until `Unmount`.
    Mount {
        mounts: Vec<Mount>,
    },
    /// Undoes `Mount`, removes the mount points that it made, and erases all in
    /// [`MOUNT_STAGING`](crate::MOUNT_STAGING).
    Unmount,

    /// Connects to a TCP port on the guest's loopback. After [`Reply::Ready`] there are no more
    /// frames: the connection carries that port's bytes, both ways.
    Connect {
        port: u16,
    },
}

/// The agent sets the clock, reseeds the kernel's generator, closes every connection that the
/// checkpoint held to the outside (its own too), takes the new identity, and only then thaws.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wake {
    pub unix_nanos: u64,
    pub entropy: [u8; 32],
    pub hostname: String,
    /// 32 hex digits.
    pub machine_id: String,
    pub purpose: Purpose,
    /// Any others are unmounted. A standby's are left as they are until it is claimed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMount {
    pub id: String,
    pub path: String,
    pub read_only: bool,
    /// Whose its files seem to be.
    pub user: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Run,
    /// Does everything but thaw the workload. A second `Wake` follows when the VM is claimed.
    Standby,
    /// As `Run`, for a standby, whose connections have been closed already.
    Claim,
    /// The VM only serves files: its workload stays frozen and its disk untouched.
    Inspect,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Ready,
    Failed(Failure),
    Status(Status),
    Activity(Activity),
    Command(CommandInfo),
    Outcome(Box<Outcome>),
    /// One data frame follows. `end` is the offset just after it; offsets count the bytes of both
    /// streams together.
    Output {
        stream: Stream,
        end: u64,
    },
    /// The `bytes` before offset `end` are no longer kept.
    Gap {
        bytes: u64,
        end: u64,
    },
    Exit(Exit),
    Entry(Entry),
    Details(Box<Details>),
    Change(Box<Change>),
    /// An unused byte range of the root disk.
    Free(Range<u64>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The agent's [`VERSION`](crate::VERSION).
    pub version: u32,
    pub running_commands: u32,
    /// How many of those run on a terminal that nobody is attached to.
    #[serde(default)]
    pub unattended_terminals: u32,
    /// CPU time that the workload has used.
    pub workload_cpu_micros: u64,
    pub memory_total_bytes: u64,
    pub memory_used_bytes: u64,
    pub memory_cache_bytes: u64,
    pub disk_total_bytes: u64,
    pub disk_used_bytes: u64,
    /// The root file system has met I/O errors, as when the host's disk is full.
    pub disk_failed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    /// Names the path, user or command at fault, and reads as a sentence's end.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    FileNotFound,
    CommandNotFound,
    /// A path has the wrong file type, already exists, or is a directory that is not empty.
    FileConflict,
    /// A file no longer holds what the caller read from it.
    Changed,
    /// The command has ended, has no terminal, or its input is closed.
    CommandConflict,
    UnknownUser,
    /// A missing working directory, a bad archive, a name that is too long.
    Invalid,
    PermissionDenied,
    DiskFull,
    TooManyCommands,
    PortClosed,
    TimedOut,
    Unsupported,
    #[serde(other)]
    Other,
}
