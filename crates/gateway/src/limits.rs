//! Limits that keep one sandbox from starving the rest. Each is per sandbox unless noted.

use std::time::Duration;

/// Open TCP connections. Package managers use about 50. Each costs the server two descriptors.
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
/// Leaf certificates cached for the whole server. A miss costs one signature, as a handshake does.
pub const CERTIFICATES: usize = 1024;

/// A TLS handshake, a database login, or the wait for a web client's first bytes. Generous,
/// since an emulated guest on a busy host is slow.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(20);
/// Resolving a name and connecting to it.
pub const DIAL_TIME: Duration = Duration::from_secs(20);
/// The wait for the head of the next HTTP/1 request, or the next DNS query over TCP.
pub const IDLE_TIME: Duration = Duration::from_secs(60);

/// What hyper may queue for one HTTP/2 stream whose reader is slow.
pub(crate) const SEND_BUFFER_BYTES: usize = 64 * 1024;
