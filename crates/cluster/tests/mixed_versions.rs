//! Control and a node may be a release apart. `node_api_1.jsonl` holds messages as the first
//! release of version 1 wrote them. Add to it, and never change a line.

#![allow(clippy::unwrap_used)]

use serde::{Deserialize, Serialize};
use serde_json::Value;
use warren_cluster::{ControlCall, NodeCall};
use warren_node_api::Record;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    Control(Box<ControlCall>),
    Node(Box<NodeCall>),
    Record(Box<Record>),
}

fn released() -> impl Iterator<Item = Value> {
    include_str!("node_api_1.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

fn read_and_write(message: &Value) -> Value {
    let read = Message::deserialize(message).map_err(|error| format!("{error} in {message}"));
    serde_json::to_value(read.unwrap()).unwrap()
}

fn has_all_of(new: &Value, old: &Value) -> bool {
    match old {
        Value::Object(fields) => fields.iter().all(|(name, old)| has_all_of(&new[name], old)),
        Value::Array(items) => new.as_array().is_some_and(|new| {
            new.len() == items.len() && new.iter().zip(items).all(|(new, old)| has_all_of(new, old))
        }),
        _ => new == old,
    }
}

#[test]
fn an_older_peers_messages_are_understood_and_it_finds_all_its_fields_in_ours() {
    for message in released() {
        assert!(has_all_of(&read_and_write(&message), &message), "{message}");
    }
}

/// Adds an unknown field to every struct. Variants, maps and durations cannot gain fields, and a
/// policy with an unknown field must be rejected, not partly enforced.
fn add_fields(value: &mut Value) {
    let Value::Object(fields) = value else { return };
    fields.values_mut().for_each(add_fields);
    if fields.len() > 1 && !fields.contains_key("nanos") {
        fields.insert("added_later".into(), true.into());
    }
}

#[test]
fn a_newer_peers_fields_are_ignored() {
    for message in released() {
        let mut newer = message.clone();
        add_fields(&mut newer);
        assert_eq!(read_and_write(&newer), read_and_write(&message));
    }
}
