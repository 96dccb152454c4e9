//! Ports of a sandbox that can be reached over HTTP.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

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
    pub port: u16,
    pub public: bool,
    pub url: String,
    /// Opens a private port, as `Warren-Port-Token` or a bearer token, until it is un-exposed.
    pub token: String,
    /// Signs a browser in, and takes it to `url`.
    pub link: String,
}
