//! Warren's HTTP API.
//!
//! `serving` turns listeners into requests and knows no route. `native` is the `/v1` API: each of
//! its handlers parses, authorises and calls [`Control`]. `e2b` does the same for E2B's SDKs.
//! `telemetry` counts and logs what passes between them. `ports` takes the requests that are for a
//! server in a sandbox, and `interpreter` speaks to the one that runs code.

mod console;
mod e2b;
mod interpreter;
mod lifeline;
mod native;
mod ports;
mod serving;
mod telemetry;

use std::sync::Arc;

use axum::middleware::from_fn;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use warren_control::Control;

use crate::e2b::E2b;
use crate::native::{Api, Origin};
use crate::ports::{Domain, Ports};
pub use crate::serving::Tls;
use crate::telemetry::Telemetry;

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

/// Serves until `stop`. Requests under way then get a moment to end.
pub async fn serve(
    control: Arc<Control>,
    listeners: Listeners,
    settings: Settings,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let origin = Origin::new(&settings, &listeners)?;
    let domain = Domain::new(&settings, &listeners)?;
    let telemetry = Arc::new(Telemetry::new());
    let e2b = E2b::new(control.clone(), origin.clone(), domain.clone());
    let ports = Ports {
        control: control.clone(),
        domain: domain.clone(),
        e2b: telemetry.observe(e2b.sandbox_routes()),
        stop: stop.clone(),
    };
    let counting = telemetry.count_operations(control.ended_operations());
    let routers =
        Api::new(control, origin, domain, telemetry.clone(), stop.clone()).into_routers()?;

    let serve = |listener, router: axum::Router| {
        serving::serve(
            listener,
            ports
                .before(
                    telemetry.observe(router.merge(e2b.sandbox_routes()).merge(e2b.upload_route())),
                )
                .layer(from_fn(lifeline::attach)),
            settings.tls.clone(),
            stop.clone(),
        )
    };
    let data = listeners.data.map(|listener| serve(listener, routers.data));
    tokio::join!(
        serve(listeners.api, routers.api.merge(e2b.control_routes()).merge(console::routes())),
        futures_util::future::OptionFuture::from(data),
        stop.run_until_cancelled(counting),
    );
    Ok(())
}
