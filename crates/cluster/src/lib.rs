//! What joins machines into a cluster.
//!
//! Control and a node call each other over a `link`, with the types in `messages`. At control's
//! end, a [`Remote`] makes a node look like one in the same process. At the node's end, a
//! [`Member`] answers those calls, keeps its lease, and moves checkpoints to and from the
//! [`Bucket`].

mod bucket;
mod link;
mod member;
mod messages;
mod remote;

pub use bucket::Bucket;
pub use link::{Channel, Link, Peer};
pub use member::{ExitReason, Member, MemberConfig};
pub use messages::{
    ControlCall, Credentials, Envelope, NodeCall, Object, ReplicationStatus, Settings, Unreplicated,
};
pub use remote::Remote;

/// A key for one purpose, from a secret that serves several.
pub fn derive_key(secret: &[u8], purpose: &str) -> [u8; 32] {
    let tag = ring::hmac::sign(
        &ring::hmac::Key::new(ring::hmac::HMAC_SHA256, secret),
        purpose.as_bytes(),
    );
    std::array::from_fn(|index| tag.as_ref()[index])
}

/// The addresses of `HOST:PORT`, or none if it does not resolve.
pub async fn resolve(address: &str) -> Vec<std::net::IpAddr> {
    tokio::net::lookup_host(address).await.into_iter().flatten().map(|found| found.ip()).collect()
}
