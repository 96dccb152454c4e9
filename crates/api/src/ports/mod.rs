//! Serves sandboxes' exposed ports, each on an origin of its own.
//!
//! This stands in front of a listener's routes. A request whose host looks like a port's is
//! answered here, whatever its path, so a guest's page never shares an origin with the API.

mod credentials;
mod host;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL, HOST, LOCATION, SET_COOKIE};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use tokio_util::sync::CancellationToken;
use warren_control::Control;
use warren_model::{Code, E2B_PORTS, EVERY_PORT, Result, SandboxId};

use self::host::Names;
use crate::base::domain::{Addressed, Domain};
use crate::base::forward::{forward, remove_connection_options};
use crate::base::problem::Refusal;
use crate::base::request_guard::RequestGuard;
use crate::base::tokens::bearer;

/// Lets a server that has no login of its own refuse to serve the public.
const PORT_ACCESS: &str = "warren-port-access";

#[derive(Clone)]
pub(crate) struct Ports {
    pub control: Arc<Control>,
    pub domain: Domain,
    /// Answers for [`E2B_PORTS`].
    pub e2b: Router,
    pub stop: CancellationToken,
}

impl Ports {
    pub(crate) fn before(&self, routes: Router) -> Router {
        Router::new()
            .fallback_service(routes)
            .layer(from_fn_with_state(Arc::new(self.clone()), divert))
    }

    async fn serve(
        &self,
        authority: &str,
        port: &str,
        sandbox: &SandboxId,
        mut request: Request,
    ) -> Result<Response> {
        let port = port.parse().map_err(|_| Code::NotFound.because("there is no such port"))?;
        if E2B_PORTS.contains(&port) {
            request.extensions_mut().insert(Addressed(sandbox.clone()));
            let Ok(response) = TowerToHyperService::new(self.e2b.clone()).call(request).await;
            return Ok(response);
        }
        let exposed = self.control.sandboxes.exposed(sandbox, port).await?;
        let locked = || {
            // As E2B answers.
            let code =
                if exposed.port == EVERY_PORT { Code::Forbidden } else { Code::Unauthenticated };
            code.because("this port needs its token; open its link, or send `Warren-Port-Token`")
        };
        if let Some((token, location)) = credentials::in_link(request.uri()) {
            self.control.sandboxes.port_opened_by(&exposed, &[token]).await?.ok_or_else(locked)?;
            let cookie = credentials::cookie(token, &self.domain.scheme);
            let headers =
                [(LOCATION, location), (SET_COOKIE, cookie), (CACHE_CONTROL, "no-store".into())];
            return Ok((StatusCode::SEE_OTHER, headers).into_response());
        }
        let mut key_id = None;
        if !exposed.settings.public {
            let offered = Vec::from_iter(credentials::offered(request.headers(), authority));
            let opener = self
                .control
                .sandboxes
                .port_opened_by(&exposed, &offered)
                .await?
                .ok_or_else(locked)?;
            RequestGuard::of(request.extensions()).bind_to(&self.control, &opener)?;
            key_id = opener.key_id().map(str::to_owned);
        }
        if request.method() == Method::CONNECT {
            return Err(Code::InvalidRequest
                .because("a port does not take CONNECT; use `warren port` for plain TCP"));
        }

        let headers = request.headers_mut();
        remove_connection_options(headers);
        credentials::strip(headers);
        // An operator may have put a key of any shape in admin.key.
        if let Some(key) = bearer(headers)
            && !self
                .control
                .access
                .authenticate(key)
                .await
                .is_err_and(|error| error.code == Code::Unauthenticated)
        {
            headers.remove(AUTHORIZATION);
        }
        let access = if exposed.settings.public { "public" } else { "token" };
        headers.insert(PORT_ACCESS, HeaderValue::from_static(access));
        let names = Names {
            scheme: &self.domain.scheme,
            authority,
            port,
            host_header: &exposed.settings.host_header,
        };
        names.rewrite_request(headers)?;
        let tunnel = self.control.sandboxes.connect(&exposed, port, key_id.as_deref()).await?;
        let mut response = forward(request, tunnel, self.stop.clone()).await?;
        credentials::confine(response.headers_mut());
        names.rewrite_response(response.headers_mut());
        Ok(response)
    }
}

async fn divert(State(ports): State<Arc<Ports>>, request: Request, next: Next) -> Response {
    let named = {
        let hosts =
            request.headers().get_all(HOST).into_iter().filter_map(|host| host.to_str().ok());
        let mut authorities =
            request.uri().authority().map(Authority::as_str).into_iter().chain(hosts);
        authorities
            .find_map(|authority| Some((authority.to_owned(), ports.domain.split(authority)?)))
    };
    match named {
        Some((authority, (port, sandbox))) => {
            ports.serve(&authority, &port, &sandbox, request).await.map_err(Refusal).into_response()
        }
        None => next.run(request).await,
    }
}
