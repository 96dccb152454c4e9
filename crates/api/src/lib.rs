//! Warren's HTTP API.
//!
//! `serving` turns listeners into requests, and knows no route. Four front ends answer them:
//! `native` is the `/v1` API, `e2b` is for E2B's SDKs, `ports` reaches servers in sandboxes, and
//! `console` serves the web pages. A handler parses, authorises and calls [`Control`]. `base` has
//! what they share.

mod base;
mod console;
mod e2b;
mod native;
mod ports;
mod serving;

use std::sync::Arc;

use axum::middleware::from_fn;
use tokio_util::sync::CancellationToken;
use warren_control::Control;

use crate::base::domain::Domain;
use crate::base::metrics::Metrics;
use crate::base::origin::Origin;
use crate::base::request_guard;
use crate::e2b::E2b;
use crate::native::Api;
use crate::ports::Ports;
pub use base::settings::{Listeners, Settings};
pub use serving::Tls;

/// Serves until `stop`. Requests under way then get a moment to end.
pub async fn serve(
    control: Arc<Control>,
    listeners: Listeners,
    settings: Settings,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let origin = Origin::new(&settings, &listeners)?;
    let domain = Domain::new(&settings, &listeners)?;
    let metrics = Arc::new(Metrics::new());
    let e2b = E2b::new(control.clone(), origin.clone(), domain.clone());
    let ports = Ports {
        control: control.clone(),
        domain: domain.clone(),
        e2b: metrics.observe(e2b.sandbox_routes()),
        stop: stop.clone(),
    };
    let counting = metrics.count_operations(control.operations.ended());
    let routers =
        Api::new(control, origin, domain, metrics.clone(), stop.clone()).into_routers()?;

    let serve = |listener, router: axum::Router| {
        serving::serve(
            listener,
            ports
                .before(
                    metrics.observe(router.merge(e2b.sandbox_routes()).merge(e2b.upload_route())),
                )
                .layer(from_fn(request_guard::attach)),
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
