//! A command on a terminal: a WebSocket joins its terminal to ours.

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, isatty, tcgetattr, tcgetwinsize, tcsetattr};
use serde::Deserialize;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_tungstenite::tungstenite::Message;
use warren_client::Request;
use warren_model::{Exit, Gap, Interrupted, Pty};

use super::stdio::{self, Stream};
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

/// Our terminal's size, or 80 by 24 if we have none.
pub(crate) fn size() -> Pty {
    let mut sizes =
        [stdin(), stdout(), stderr()].into_iter().filter_map(|file| tcgetwinsize(file).ok());
    let size = sizes.find(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or(Pty { cols: 80, rows: 24 }, |size| Pty { cols: size.ws_col, rows: size.ws_row })
}

/// Our terminal passes every key on, Ctrl-C too, until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

pub(super) struct Terminal {
    keys: Keys,
    offset: u64,
    _raw: Option<RawMode>,
}

impl Terminal {
    pub(super) fn open() -> Result<Self> {
        let ours = isatty(stdin()) && !stdio::in_background();
        let raw = ours.then(RawMode::enter).transpose().context("cannot take over the terminal")?;
        let resized = signal(SignalKind::window_change())?;
        Ok(Self {
            keys: Keys { input: Some(stdio::read_input()), mid_line: false, resized },
            offset: 0,
            _raw: raw,
        })
    }
}

/// What goes to the command's terminal.
struct Keys {
    input: Option<stdio::Input>,
    mid_line: bool,
    resized: Signal,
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
            _ = self.resized.recv() => resize(),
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
}

fn resize() -> Message {
    Message::text(serde_json::json!({ "resize": size() }).to_string())
}

impl Channel for Terminal {
    async fn stream(&mut self, attach: Request) -> Result<End> {
        let (mut sink, mut messages) =
            attach.query(&[("offset", self.offset)]).websocket().await?.split();

        let send = async {
            // The size may have changed while there was no connection.
            let mut message = resize();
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
                        stdio::write(Stream::Stdout, bytes.into()).await?;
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
