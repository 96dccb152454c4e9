//! Limits that keep one sandbox from starving the rest. Each is per sandbox unless noted.

use std::time::Duration;

/// Open TCP connections. Package managers use about 50. Each costs the worker two descriptors.
pub const CONNECTIONS: usize = 256;
/// Concurrent requests on one HTTP/2 connection: the least that RFC 9113 recommends.
pub const STREAMS: u32 = 100;
/// The head of a request or response, and a ClientHello.
pub const HEAD_BYTES: usize = 64 * 1024;
/// Names with a stand-in address. Beyond this, the least recently used name is evicted.
pub const NAMES: usize = 4096;
/// Threads busy with the host's resolver or with hashing a password. Neither can be cancelled.
pub const THREADS: usize = 8;
/// Different addresses that one connection may be redialled at before it is closed.
pub const ADDRESSES: usize = 64;
/// Decisions kept in the log.
pub const DECISIONS: usize = 1024;
/// Characters of free text in a decision.
pub const DETAIL_CHARS: usize = 256;
/// Entries in each list of a policy.
pub const POLICY_ENTRIES: usize = 1024;
/// A secret, or the template of a header's value.
pub const VALUE_BYTES: usize = 16 * 1024;
/// Requests that wait for a person's approval.
pub const APPROVALS: usize = 16;
/// Requests for approval that may go unanswered at once. After that it is one in each interval.
pub const UNANSWERED: u32 = 64;
pub const UNANSWERED_INTERVAL: Duration = Duration::from_secs(30);
/// The path of a request that is held, which a person must be able to read whole.
pub const HELD_PATH_BYTES: usize = 2048;
/// The commands of one git push, which is about 8,000 refs.
pub const PUSH_BYTES: usize = 1 << 20;
/// How much of a request is read while it waits for approval. All that may wait take half the room.
pub const HELD_BODY_BYTES: usize = BUFFERED_BYTES / APPROVALS / 2;
/// The bodies that are held in memory to be checked or signed. One request may take it all.
pub const BUFFERED_BYTES: usize = 64 << 20;
/// Sessions on one SSH connection, as OpenSSH allows.
pub const SSH_SESSIONS: usize = 10;
/// How far either side of an SSH session may send ahead.
pub const SSH_WINDOW_BYTES: u32 = 512 << 10;
/// Leaf certificates cached for the whole server. A miss costs one signature, as a handshake does.
pub const CERTIFICATES: usize = 1024;

/// A TLS handshake, a database login, or the wait for a web client's first bytes. Generous,
/// since an emulated guest on a busy host is slow.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(20);
/// Resolving a name and connecting to it.
pub const DIAL_TIME: Duration = Duration::from_secs(20);
/// The wait for the head of the next HTTP/1 request, or the next DNS query over TCP.
pub const IDLE_TIME: Duration = Duration::from_secs(60);

/// The wait for the next piece of a body that is being checked. git may be packing meanwhile.
pub const BODY_TIME: Duration = Duration::from_secs(600);

/// What hyper may queue for one HTTP/2 stream whose reader is slow.
pub(crate) const SEND_BUFFER_BYTES: usize = 64 * 1024;
