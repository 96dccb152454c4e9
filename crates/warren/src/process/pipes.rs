//! A command without a terminal: its output comes as server-sent events, and its input goes in
//! requests. Each waits for the slower side, so neither loses a byte or piles up in memory.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::StreamExt;
use sse_stream::SseStream;
use warren_client::{Request, at_most_once, code_of};
use warren_model::{Code, Exit, Gap, Interrupted, SendStdin};

use super::ends::{Input, Sink, Stream};
use super::{Channel, End, Process};
use crate::output::note;

/// Small reads are gathered up to about this much, since each request costs a round trip.
const INPUT_BYTES: usize = 1 << 20;

pub(super) struct Output<S> {
    sink: S,
    last_event: Option<String>,
    events: u64,
    /// It only looks on, so output that is no longer kept is no error.
    is_onlooker: bool,
    /// The offset at which to stop, as if the command had ended.
    until: Option<u64>,
}

impl<S> Output<S> {
    pub(super) fn new(sink: S) -> Self {
        Self { sink, last_event: None, events: 0, is_onlooker: false, until: None }
    }

    pub(super) fn onlooker(sink: S, until: Option<u64>) -> Self {
        Self { is_onlooker: true, until, ..Self::new(sink) }
    }
}

impl<S: Sink> Channel for Output<S> {
    async fn stream(&mut self, mut attach: Request) -> Result<End> {
        if let Some(id) = &self.last_event {
            attach = attach.header("last-event-id", id);
        }
        let mut events = SseStream::from_bytes_stream(attach.send().await?.bytes_stream());
        while let Some(Ok(event)) = events.next().await {
            let (Some(name), Some(data)) = (event.event, event.data) else { continue };
            match name.as_str() {
                "stdout" => self.sink.write(Stream::Stdout, decode(&data)?).await?,
                "stderr" => self.sink.write(Stream::Stderr, decode(&data)?).await?,
                "exit" => return Ok(End::Exit(serde_json::from_str(&data)?)),
                "interrupted" => {
                    return Ok(End::Interrupted(
                        serde_json::from_str::<Interrupted>(&data)?.reason,
                    ));
                }
                "gap" => {
                    let Gap { bytes } = serde_json::from_str(&data)?;
                    ensure!(self.is_onlooker, "{bytes} bytes of the command's output were lost");
                    note(format_args!("{bytes} bytes of output are no longer kept"));
                }
                _ => {}
            }
            self.last_event = event.id.or(self.last_event.take());
            self.events += 1;
            let offset = self.last_event.as_ref().and_then(|id| id.parse().ok());
            if self.until.is_some() && offset >= self.until {
                return Ok(End::Exit(Exit::default()));
            }
        }
        Ok(End::Broken)
    }

    fn position(&self) -> u64 {
        self.events
    }
}

fn decode(data: &str) -> Result<Vec<u8>> {
    Ok(STANDARD.decode(serde_json::from_str::<warren_model::Output>(data)?.data)?)
}

/// Forwards `input` until it ends, or until the command's stdin closes.
pub(super) async fn send_input(process: &Process<'_>, mut input: Input) -> Result<()> {
    loop {
        let first = input.recv().await.transpose().context("cannot read standard input")?;
        let close = first.is_none();
        let mut bytes = first.unwrap_or_default();
        while bytes.len() < INPUT_BYTES
            && let Ok(more) = input.try_recv()
        {
            bytes.extend(more.context("cannot read standard input")?);
        }
        let body = SendStdin { data: Some(STANDARD.encode(bytes)), close: Some(close) };
        match at_most_once(|| async { process.post("stdin", &body).await?.send().await }).await {
            Err(error) if code_of(&error) == Some(Code::CommandConflict) => return Ok(()),
            // Part of it may have arrived, so neither repeating nor skipping it is safe.
            Err(error) => return Err(error.context("cannot pass all of the input on")),
            Ok(_) if close => return Ok(()),
            Ok(_) => {}
        }
    }
}
