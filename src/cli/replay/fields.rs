//! The wanted fields of one JSON object. The others are passed over, and nothing is built of them.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Deeper objects are not looked into.
const MAX_DEPTH: usize = 8;

/// Borrowed from the line, unless it has an escape.
#[derive(Deserialize)]
struct Text<'j>(#[serde(borrow)] Cow<'j, str>);

/// Calls `each` with the name and value of every field of the one object in `json`. The fields of a nested object
/// follow it, as `outer.inner`.
pub(super) fn walk<'j>(
    json: &'j str,
    each: &mut impl FnMut(&str, &'j RawValue),
) -> serde_json::Result<()> {
    let mut reader = serde_json::Deserializer::from_str(json);
    reader.deserialize_map(Walk {
        outer: "",
        depth: 0,
        each,
    })?;
    // A second object on the line would otherwise be lost in silence.
    reader.end()
}

struct Walk<'a, F> {
    outer: &'a str,
    depth: usize,
    each: &'a mut F,
}

impl<'j, F: FnMut(&str, &'j RawValue)> Visitor<'j> for Walk<'_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'j>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some((Text(key), value)) = object.next_entry::<Text, &RawValue>()? {
            let name = if self.depth == 0 {
                key
            } else {
                format!("{}.{key}", self.outer).into()
            };
            (self.each)(&name, value);
            if value.get().starts_with('{') && self.depth < MAX_DEPTH {
                let inner = Walk {
                    outer: &name,
                    depth: self.depth + 1,
                    each: &mut *self.each,
                };
                value
                    .deserialize_map(inner)
                    .map_err(serde::de::Error::custom)?;
            }
        }
        Ok(())
    }
}

/// A value as Envoy would put it into a descriptor. `None` for null and `-`, which is how it logs an absent one.
pub(super) fn text(value: &RawValue) -> Option<Cow<'_, str>> {
    match value.get() {
        "null" | "\"-\"" => None,
        quoted if quoted.starts_with('"') => {
            serde_json::from_str(quoted).ok().map(|Text(text)| text)
        }
        other => Some(other.into()),
    }
}
