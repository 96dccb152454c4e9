//! A command's output as a stream, for both of the protocols that carry it.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use warren_node_api::{Event, Events};

/// How often a silent stream shows proxies that it is alive, and finds out if its reader is.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(15);

/// Unlike [`Events`], this is cancel-safe: dropping a wait for the next event loses nothing.
pub(super) type Output = BoxStream<'static, Event>;

pub(super) fn output(events: Events) -> Output {
    stream::unfold(events, |mut events| async { Some((events.next().await?, events)) }).boxed()
}
