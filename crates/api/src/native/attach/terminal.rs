//! A terminal as a WebSocket. Binary messages are its bytes, and text messages are JSON about it.
//!
//! The two directions run side by side, so a program that reads no input still has its output sent.

use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use warren_model::{Code, Gap, Interrupted, Pty};
use warren_node_api::{Event, Guest};

use super::output::{HEARTBEAT, Output};
use crate::base::request_guard::RequestGuard;

/// The limit on one message from the client, such as a paste.
const MESSAGE_BYTES: usize = 1 << 20;
/// The wait for the client to agree to close. Leaving sooner could destroy output in flight.
const CLOSING_TIME: Duration = Duration::from_secs(60);

/// Where input goes.
pub(super) struct Keyboard {
    pub guest: Guest,
    pub command: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Instruction {
    Resize(Pty),
}

/// There is no `keyboard` if the sandbox is not running, and `output` only says so.
pub(super) fn respond(
    upgrade: WebSocketUpgrade,
    output: Output,
    keyboard: Option<Keyboard>,
    stop: CancellationToken,
    request_guard: RequestGuard,
) -> Response {
    let upgrade = upgrade.max_message_size(MESSAGE_BYTES).max_frame_size(MESSAGE_BYTES);
    upgrade.on_upgrade(|socket| async move {
        let (mut to_client, mut from_client) = socket.split();
        let farewell = tokio::select! {
            farewell = show(output, &mut to_client) => farewell,
            farewell = listen(&mut from_client, keyboard) => farewell,
            () = request_guard.revoked() => farewell(close_code::POLICY, "the token's key is gone"),
            () = stop.cancelled() => farewell(close_code::RESTART, "the server is stopping; attach again"),
        };
        let closing = async {
            let _ = to_client.send(Message::Close(Some(farewell))).await;
            while let Some(Ok(_)) = from_client.next().await {}
        };
        let _ = timeout(CLOSING_TIME, closing).await;
    })
}

async fn show(mut output: Output, client: &mut SplitSink<WebSocket, Message>) -> CloseFrame {
    loop {
        let message = match timeout(HEARTBEAT, output.next()).await {
            Ok(Some(Event::Stdout { data, .. } | Event::Stderr { data, .. })) => {
                Message::Binary(data)
            }
            Ok(Some(Event::Gap { bytes, .. })) => notice("gap", Gap { bytes }),
            Ok(Some(Event::Exit(exit))) => notice("exit", exit),
            Ok(Some(Event::Interrupted(reason))) => notice("interrupted", Interrupted { reason }),
            Ok(None) => break,
            Err(_) => Message::Ping(Bytes::new()),
        };
        if client.send(message).await.is_err() {
            break;
        }
    }
    farewell(close_code::NORMAL, "")
}

async fn listen(client: &mut SplitStream<WebSocket>, keyboard: Option<Keyboard>) -> CloseFrame {
    let Some(Keyboard { guest, command }) = keyboard else { return std::future::pending().await };
    loop {
        let outcome = match client.next().await {
            Some(Ok(Message::Binary(data))) => guest.write_stdin(&command, &data).await,
            Some(Ok(Message::Text(text))) => match serde_json::from_str(&text) {
                Ok(Instruction::Resize(size)) => guest.resize(&command, size).await,
                Err(_) => {
                    return farewell(
                        close_code::POLICY,
                        r#"send input as binary, and as text only {"resize":{"cols":N,"rows":N}}"#,
                    );
                }
            },
            Some(Ok(Message::Ping(_) | Message::Pong(_))) => Ok(()),
            Some(Ok(Message::Close(_))) | None => return farewell(close_code::NORMAL, ""),
            Some(Err(_)) => {
                return farewell(close_code::PROTOCOL, "a message was malformed, or over 1 MiB");
            }
        };
        // If the command has ended or been interrupted, its output is about to say so.
        if outcome
            .is_err_and(|error| !matches!(error.code, Code::CommandConflict | Code::Interrupted))
        {
            return farewell(close_code::ERROR, "the sandbox did not take the input; attach again");
        }
    }
}

fn notice(event: &str, data: impl Serialize) -> Message {
    Message::text(json!({"event": event, "data": data}).to_string())
}

fn farewell(code: u16, reason: &'static str) -> CloseFrame {
    CloseFrame { code, reason: reason.into() }
}
