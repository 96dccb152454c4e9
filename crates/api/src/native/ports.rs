//! Exposing a sandbox's ports, and tunnelling to them. `crate::ports` serves the exposed ones.

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;
use utoipa_axum::routes;
use warren_model::{ExposePort, Page, Paging, Port};
use warren_node_api::Tunnel;

use super::access::Subject;
use super::openapi::GuestProblems;
use super::state::{Shared, Table};
use crate::base::extract::{Input, Path, Query};
use crate::base::problem::{Result, invalid};
use crate::base::request_guard::RequestGuard;

const MESSAGE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(expose_port, list_ports))
        .routes(routes!(unexpose_port))
        .routes(routes!(tunnel_to_port))
}

#[derive(Deserialize)]
struct Numbered {
    port: u16,
}

/// Expose a port over HTTP and WebSocket
///
/// A port that is exposed already keeps its token. Each key gets its own, which ends with that key.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/ports", tag = "ports", request_body = ExposePort, responses((status = 201, body = Port)))]
async fn expose_port(
    api: Shared,
    subject: Subject,
    Input(expose): Input<ExposePort>,
) -> Result<(StatusCode, Json<Port>)> {
    let exposed = api.control.sandboxes.expose(&subject.selected, expose).await?;
    let token = api
        .control
        .sandboxes
        .port_token(&exposed, &api.control.access.grant(&subject.selected).await?);
    Ok((StatusCode::CREATED, Json(api.domain.describe(exposed, token))))
}

/// List the exposed ports, by number
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/ports", tag = "ports", params(Paging), responses((status = 200, body = Page<Port>)))]
async fn list_ports(
    api: Shared,
    subject: Subject,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Port>>> {
    let Page { items, next_cursor } =
        api.control.sandboxes.ports(&subject.selected, &paging).await?;
    if items.is_empty() {
        return Ok(Json(Page { items: Vec::new(), next_cursor }));
    }
    let grant = api.control.access.grant(&subject.selected).await?;
    let describe = |exposed| {
        let token = api.control.sandboxes.port_token(&exposed, &grant);
        api.domain.describe(exposed, token)
    };
    Ok(Json(Page { items: items.into_iter().map(describe).collect(), next_cursor }))
}

/// Stop exposing a port, and void its token
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/ports/{port}", tag = "ports", responses((status = 204)))]
async fn unexpose_port(
    api: Shared,
    subject: Subject,
    Path(Numbered { port }): Path<Numbered>,
) -> Result<StatusCode> {
    api.control.sandboxes.unexpose(&subject.selected, port).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Carry plain TCP to a port, over a WebSocket
///
/// The port need not be exposed. Binary messages are its bytes, and an empty one says that its
/// sender has no more.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/ports/{port}/tunnel", tag = "ports", responses((status = 101), GuestProblems))]
async fn tunnel_to_port(
    api: Shared,
    subject: Subject,
    Path(Numbered { port }): Path<Numbered>,
    Extension(request_guard): Extension<RequestGuard>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let upgrade = upgrade.map_err(|why| invalid(format!("this route takes a WebSocket: {why}")))?;
    let (tunnel, stop) = (subject.guest().await?.connect(port).await?, api.stop.clone());
    let upgrade = upgrade.max_message_size(MESSAGE_BYTES).max_frame_size(MESSAGE_BYTES);
    Ok(upgrade.on_upgrade(|socket| async move {
        let carrying = request_guard.until_revoked(carry(socket, tunnel));
        if let Some(Some(Err(error))) = stop.run_until_cancelled(carrying).await {
            tracing::debug!(%error, "a tunnel broke");
        }
    }))
}

/// Relays until the client closes the WebSocket, which it does once both sides have sent EOF.
async fn carry(socket: WebSocket, tunnel: Tunnel) -> anyhow::Result<()> {
    let interrupted = tunnel.interrupted();
    let ((mut to_client, mut from_client), (from_guest, mut to_guest)) =
        (socket.split(), tokio::io::split(tunnel));
    let inward = async {
        while let Some(message) = from_client.next().await {
            match message? {
                Message::Binary(data) if data.is_empty() => to_guest.shutdown().await?,
                Message::Binary(data) => to_guest.write_all(&data).await?,
                Message::Text(_) => anyhow::bail!("the client sent text"),
                Message::Ping(_) | Message::Pong(_) | Message::Close(_) => {}
            }
        }
        Ok(())
    };
    let outward = async {
        let mut chunks = ReaderStream::with_capacity(from_guest, READ_BYTES);
        while let Some(chunk) = chunks.next().await {
            to_client.send(Message::Binary(chunk?)).await?;
        }
        to_client.send(Message::Binary(Bytes::new())).await?;
        interrupted.await;
        Ok(())
    };
    tokio::select! {
        outcome = inward => outcome,
        outcome = outward => outcome,
    }
}
