//! Events and states as each stored format has them, chosen so that each key and kind that the
//! scenarios reach is in at least one.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Event, Records};

/// A later format may add keys.
fn is_within(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => old.iter().all(|(key, old)| is_within(old, &new[key])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() <= new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        _ => old == new,
    }
}

fn assert_nothing_is_lost<T: Serialize + DeserializeOwned>(lines: &str) {
    for line in lines.lines() {
        let read: T = serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        let written = serde_json::from_str(&serde_json::to_string(&read).unwrap()).unwrap();
        assert!(is_within(&serde_json::from_str(line).unwrap(), &written), "{line}");
    }
}

#[test]
fn all_that_format_1_has_stored_is_still_read() {
    assert_nothing_is_lost::<Event>(include_str!("../../../../tests/formats/1/events.jsonl"));
    assert_nothing_is_lost::<Records>(include_str!("../../../../tests/formats/1/states.jsonl"));
}
