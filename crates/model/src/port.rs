//! Ports of a sandbox that can be reached over HTTP.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Among a sandbox's exposed ports, this stands for all that are not listed.
pub const EVERY_PORT: u16 = 0;
/// Where E2B's SDKs expect its agent and its code interpreter. The server answers for both.
pub const E2B_PORTS: [u16; 2] = [49983, INTERPRETER_PORT];
pub const INTERPRETER_PORT: u16 = 49999;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExposePort {
    #[schema(minimum = 1, maximum = 65535)]
    pub port: u16,
    /// Lets in anyone who has the URL; false by default.
    pub public: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Port {
    /// 0 stands for every other port, as E2B's SDKs ask.
    pub port: u16,
    pub public: bool,
    pub url: String,
    /// Opens a private port, as `Warren-Port-Token` or a bearer token, until it is un-exposed.
    pub token: String,
    /// Signs a browser in, and takes it to `url`.
    pub link: String,
}
