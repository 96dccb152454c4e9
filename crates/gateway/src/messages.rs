//! What the server and its worker say to each other. A call's comment gives the type of its reply.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use warren_model::{Decision, Held, Outside, Policy};

use crate::name::{Name, Target};

pub(crate) type NetworkId = u64;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToWorker {
    /// The first message. The worker sends `()` once it is ready.
    Configure {
        authority: String,
        /// The authorities that upstream certificates are verified against, as hexadecimal DER.
        roots: Vec<String>,
    },
    Update {
        network: NetworkId,
        policy: Policy,
        bytes_per_s: Option<u64>,
    },
    /// Comes with a VM's TCP listener and DNS socket.
    Attach {
        network: NetworkId,
        attachment: u64,
    },
    Detach(u64),
    /// `()` after the network's [`Report`], so every earlier message is in force by then.
    Flush(NetworkId),
    Close(NetworkId),
}

/// Sent with the network's id.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToServer {
    /// The name's stand-in, or `None` if it cannot be saved.
    AddressOf(Name),
    /// `Option<Name>`.
    NameOf(Ipv4Addr),
    /// `Result<Dialled, Verdict>`, with the socket.
    Dial(Target),
    /// `Result<Secret, SecretError>`.
    Secret(String),
    /// The `Verdict` of a person, or of the time limit.
    Ask(Held),
    /// `()`.
    Report(Report),
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Dialled {
    /// Those that the socket may lead to. There are several only behind a proxy.
    pub addresses: Vec<IpAddr>,
    /// Whether this is a direct connection to an address that `allow_internal` permits.
    pub is_internal: bool,
    /// Whether a host with `ask`, `requests` or `git` rules has the same address.
    pub is_shared: bool,
    /// What the upstream sent right behind the proxy's reply.
    pub greeting: Vec<u8>,
}

/// What has happened in one network since its last report.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    /// How many decisions were dropped before these.
    pub dropped: u64,
    pub decisions: Vec<Decision>,
    pub outside: Vec<Outside>,
    /// Bytes of TCP payload from the guest.
    pub sent_bytes: u64,
}
