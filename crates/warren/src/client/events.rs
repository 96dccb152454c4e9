//! Reads server-sent events, as the API writes them.

use anyhow::{Result, ensure};

/// Far above any event that the server sends.
const EVENT_BYTES: usize = 16 << 20;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Event {
    pub name: String,
    pub id: Option<String>,
    pub data: String,
}

#[derive(Default)]
pub(crate) struct EventReader {
    line: Vec<u8>,
    event: Event,
}

impl EventReader {
    /// Returns the events that these bytes complete.
    pub(crate) fn feed(&mut self, mut bytes: &[u8]) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        while std::io::BufRead::read_until(&mut bytes, b'\n', &mut self.line)? > 0 {
            ensure!(
                self.line.len() + self.event.data.len() <= EVENT_BYTES,
                "the server sent an endless event"
            );
            if !self.line.ends_with(b"\n") {
                break;
            }
            let line = String::from_utf8(std::mem::take(&mut self.line))?;
            let line = line.trim_end_matches(['\n', '\r']);
            let (field, value) = line.split_once(':').unwrap_or((line, ""));
            let value = value.strip_prefix(' ').unwrap_or(value);
            match field {
                "event" => self.event.name = value.to_owned(),
                "id" => self.event.id = Some(value.to_owned()),
                // It is JSON, which needs no newlines between its lines.
                "data" => self.event.data.push_str(value),
                _ if line.is_empty() && self.event != Event::default() => {
                    events.push(std::mem::take(&mut self.event))
                }
                _ => {}
            }
        }
        Ok(events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_wherever_the_stream_is_split_and_half_of_one_is_none() {
        let stream = ": alive\n\nevent: stdout\nid: 3\ndata: \"é\"\n\nevent:exit\r\ndata:{}\r\n\r\nid: 9\ndata: cut\n";
        for split in 0..stream.len() {
            let (first, second) = stream.as_bytes().split_at(split);
            let mut reader = EventReader::default();
            let events: Vec<_> =
                [first, second].iter().flat_map(|part| reader.feed(part).unwrap()).collect();
            let expected = [
                Event { name: "stdout".into(), id: Some("3".into()), data: "\"é\"".into() },
                Event { name: "exit".into(), id: None, data: "{}".into() },
            ];
            assert_eq!(events, expected, "split at {split}");
        }
    }
}
