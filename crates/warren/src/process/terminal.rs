//! A command on a terminal: a WebSocket joins its terminal to ours.

use anyhow::Result;
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use tokio_tungstenite::tungstenite::Message;
use warren_client::Request;
use warren_model::{Exit, Gap, Interrupted};

use super::ends::{Input, Sink, Sizes, Stream};
use super::{Channel, End};

/// Ctrl-D, which is how a terminal's input ends.
const END_OF_FILE: u8 = 4;

#[derive(Deserialize)]
#[serde(tag = "event", content = "data", rename_all = "snake_case")]
enum Notice {
    Gap(Gap),
    Exit(Exit),
    Interrupted(Interrupted),
}

pub(super) struct Terminal<S> {
    keys: Keys,
    sink: S,
    offset: u64,
}

impl<S> Terminal<S> {
    pub(super) fn new(input: Input, sizes: Sizes, sink: S) -> Self {
        Self { keys: Keys { input: Some(input), mid_line: false, sizes }, sink, offset: 0 }
    }
}

/// What goes to the command's terminal.
struct Keys {
    input: Option<Input>,
    mid_line: bool,
    sizes: Sizes,
}

impl Keys {
    async fn next(&mut self) -> Message {
        let typed = async {
            match &mut self.input {
                Some(input) => input.recv().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Ok(()) = self.sizes.changed() => self.resize(),
            typed = typed => Message::binary(match typed {
                Some(Ok(bytes)) => {
                    self.mid_line = !bytes.ends_with(b"\n");
                    bytes
                }
                _ => {
                    self.input = None;
                    // In mid-line, the first Ctrl-D only flushes the line, so EOF takes two.
                    vec![END_OF_FILE; 1 + usize::from(self.mid_line)]
                }
            }),
        }
    }

    fn resize(&self) -> Message {
        Message::text(serde_json::json!({ "resize": *self.sizes.borrow() }).to_string())
    }
}

impl<S: Sink> Channel for Terminal<S> {
    async fn stream(&mut self, attach: Request) -> Result<End> {
        let (mut sink, mut messages) =
            attach.query(&[("offset", self.offset)]).websocket().await?.split();

        let send = async {
            // The size may have changed while there was no connection.
            let mut message = self.keys.resize();
            while sink.send(message).await.is_ok() {
                message = self.keys.next().await;
            }
            // What the server sent before it hung up is still to be read.
            std::future::pending().await
        };
        let receive = async {
            while let Some(Ok(message)) = messages.next().await {
                match message {
                    Message::Binary(bytes) => {
                        self.offset += bytes.len() as u64;
                        self.sink.write(Stream::Stdout, bytes.into()).await?;
                    }
                    Message::Text(text) => match serde_json::from_str(&text) {
                        Ok(Notice::Gap(gap)) => self.offset = self.offset.saturating_add(gap.bytes),
                        Ok(Notice::Exit(exit)) => return Ok(End::Exit(exit)),
                        Ok(Notice::Interrupted(interrupted)) => {
                            return Ok(End::Interrupted(interrupted.reason));
                        }
                        // Ignore an unknown notice, which may come from a newer server.
                        Err(_) => {}
                    },
                    _ => {}
                }
            }
            Ok(End::Broken)
        };
        tokio::select! { end = receive => end, never = send => never }
    }

    fn position(&self) -> u64 {
        self.offset
    }
}
