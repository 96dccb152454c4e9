//! Records a code cell as a step, from the interpreter's events on their way to the client.

use axum::body::Body;
use futures_util::{TryStreamExt, stream};
use serde::Deserialize;
use warren_node_api::CodeStep;

/// A longer event, such as a chart, is left out of the step's output.
const EVENT_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Event {
    Stdout { text: String },
    Stderr { text: String },
    Result { text: String },
    Error { name: String, value: String },
    EndOfExecution,
}

struct Watcher {
    step: Option<CodeStep>,
    line: Vec<u8>,
    output: Vec<u8>,
    has_raised: bool,
}

pub(super) fn watch(events: Body, step: CodeStep) -> Body {
    let watcher =
        Watcher { step: Some(step), line: Vec::new(), output: Vec::new(), has_raised: false };
    let state = (events.into_data_stream(), watcher);
    Body::from_stream(stream::try_unfold(state, async |(mut events, mut watcher)| {
        let Some(data) = events.try_next().await? else { return Ok::<_, axum::Error>(None) };
        watcher.read(&data).await;
        Ok(Some((data, (events, watcher))))
    }))
}

impl Watcher {
    /// Ends the step before the client learns that the cell has ended.
    async fn read(&mut self, data: &[u8]) {
        for piece in data.split_inclusive(|byte| *byte == b'\n') {
            let Some(step) = &mut self.step else { return };
            if self.line.len() <= EVENT_BYTES {
                self.line.extend_from_slice(piece);
            }
            if !piece.ends_with(b"\n") {
                continue;
            }
            let text = match serde_json::from_slice(&std::mem::take(&mut self.line)) {
                Ok(Event::Stdout { text } | Event::Stderr { text }) => text,
                Ok(Event::Result { text }) => text + "\n",
                Ok(Event::Error { name, value }) => {
                    self.has_raised = true;
                    format!("{name}: {value}\n")
                }
                Ok(Event::EndOfExecution) => {
                    step.end(Some(self.has_raised.into()), &self.output).await;
                    self.step = None;
                    return;
                }
                Err(_) => continue,
            };
            self.output.extend(text.bytes());
            self.output.drain(..self.output.len().saturating_sub(step.output_bytes()));
        }
    }
}

/// The cell was cut off, as by its timeout.
impl Drop for Watcher {
    fn drop(&mut self) {
        if let (Some(mut step), Ok(runtime)) =
            (self.step.take(), tokio::runtime::Handle::try_current())
        {
            let output = std::mem::take(&mut self.output);
            runtime.spawn(async move { step.end(None, &output).await });
        }
    }
}
