//! Output as server-sent events. An event's id is the offset to resume from.

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use warren_model::{Gap, Interrupted};
use warren_node_api::Event;

use super::output::{HEARTBEAT, Output};

pub(super) fn respond(output: Output) -> Response {
    let events = Sse::new(output.map(encode)).keep_alive(KeepAlive::new().interval(HEARTBEAT));
    // Without this, nginx in front of us would hold events back.
    ([("x-accel-buffering", "no")], events).into_response()
}

fn encode(event: Event) -> Result<sse::Event, axum::Error> {
    let named = |name| sse::Event::default().event(name);
    let bytes = |data| warren_model::Output { data: BASE64_STANDARD.encode(data) };
    match event {
        Event::Stdout { data, end } => named("stdout").id(end.to_string()).json_data(bytes(data)),
        Event::Stderr { data, end } => named("stderr").id(end.to_string()).json_data(bytes(data)),
        Event::Gap { bytes, end } => named("gap").id(end.to_string()).json_data(Gap { bytes }),
        Event::Exit(exit) => named("exit").json_data(exit),
        Event::Interrupted(reason) => named("interrupted").json_data(Interrupted { reason }),
    }
}
