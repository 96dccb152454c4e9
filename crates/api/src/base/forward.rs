//! Proxies one request to a guest's server, streaming both bodies.

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version};
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;
use warren_model::{Code, Result};
use warren_node_api::Tunnel;

use super::request_guard::RequestGuard;

/// The limit on the head of the guest's response.
const HEAD_BYTES: usize = 128 << 10;
const HOP_BY_HOP: [&str; 7] = [
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

pub(crate) async fn forward(
    mut request: Request,
    tunnel: Tunnel,
    stop: CancellationToken,
) -> Result<Response> {
    let broken = |error| {
        Code::GuestError
            .because(format!("the server in the sandbox gave no HTTP response: {error}"))
    };
    let wants_websocket = request.version() == Version::HTTP_11
        && request
            .headers()
            .get(UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let request_guard = RequestGuard::of(request.extensions());
    let client = wants_websocket.then(|| hyper::upgrade::on(&mut request));
    renew_hop_by_hop(request.headers_mut(), wants_websocket);
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;

    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.max_buf_size(HEAD_BYTES).title_case_headers(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(tunnel)).await.map_err(broken)?;
    // The task ends with the response's body, or when the client drops that.
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(broken)?;

    let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switching {
        let client = client.ok_or_else(|| {
            Code::GuestError.because("the server in the sandbox switched protocols unasked")
        })?;
        let splicing =
            request_guard.until_revoked(splice(client, hyper::upgrade::on(&mut response)));
        tokio::spawn(stop.run_until_cancelled_owned(splicing));
    }
    renew_hop_by_hop(response.headers_mut(), switching);
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

async fn splice(client: OnUpgrade, guest: OnUpgrade) {
    if let Ok((client, guest)) = tokio::try_join!(client, guest) {
        // An error only means that one side has gone.
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest))
            .await;
    }
}

/// Removes `Connection` and the headers that it names, but for `Upgrade`. Call it before adding a
/// header that the guest relies on, or a client could have that one removed.
pub(crate) fn remove_connection_options(headers: &mut HeaderMap) {
    let listed = headers.get_all(CONNECTION).into_iter().filter_map(|names| names.to_str().ok());
    let listed: Vec<_> =
        listed.flat_map(|names| names.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in listed.iter().filter(|name| !name.eq_ignore_ascii_case(UPGRADE.as_str())) {
        headers.remove(name);
    }
    headers.remove(CONNECTION);
}

fn renew_hop_by_hop(headers: &mut HeaderMap, websocket: bool) {
    remove_connection_options(headers);
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    if websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}
