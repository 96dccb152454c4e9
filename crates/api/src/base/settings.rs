//! What the operator chooses for the listeners.

use tokio::net::TcpListener;

use crate::serving::Tls;

#[derive(Clone, Default)]
pub struct Settings {
    /// Where clients reach the API listener. Without it, each request's `Host` says.
    pub public_url: Option<String>,
    /// Where clients reach the data listener.
    pub data_url: Option<String>,
    /// Exposed ports are served at `PORT-ID.DOMAIN`; `localhost` by default.
    pub domain: Option<String>,
    /// For both listeners.
    pub tls: Option<Tls>,
}

pub struct Listeners {
    pub api: TcpListener,
    /// Serves command output, and takes no API key. Attach URLs point here if it is present.
    pub data: Option<TcpListener>,
}
