//! How a log's fields become a call, and the packed form in which a call waits for its turn.

use std::borrow::Cow;

use bytes::{Buf, BufMut, Bytes};

use crate::cli::check::parse_descriptor;
use crate::model::{Descriptor, Entry, Intent, Millis};
use crate::rules::canonical_address;
use crate::rules::suite::parse_time;

/// In place of a length, for a field with no value.
const ABSENT: u32 = u32::MAX;
/// The end of the year 9999.
const LAST_TIME: f64 = 253_402_300_799_999.0;

/// One `--descriptor`: entries whose values name fields.
pub(super) fn parse_recipe(text: &str) -> Result<Box<[Entry]>, &'static str> {
    let is_whole = |entry: &Entry| !entry.key.is_empty() && !entry.value.is_empty();
    let entries = parse_descriptor(text.as_bytes())
        .ok()
        .filter(|entries| entries.iter().all(is_whole));
    entries
        .map(Box::from)
        .ok_or("each entry must be KEY=FIELD, or KEY==TEXT for a fixed value")
}

enum ValueSource {
    Fixed(Bytes),
    /// An index into `LogMapping::fields`.
    Field(usize),
    /// The same, for `remote_address`: Envoy logs that with its port, but sends it without.
    Address(usize),
}

pub(super) struct LogMapping {
    /// The names to read from each line, the time's first.
    pub fields: Vec<String>,
    cost: Option<usize>,
    descriptors: Vec<Vec<(Bytes, ValueSource)>>,
}

impl LogMapping {
    pub(super) fn new(recipes: &[Box<[Entry]>], time: &str, cost: Option<&str>) -> Self {
        let mut fields = vec![time.to_owned()];
        let mut index_of = |name: &str| {
            fields
                .iter()
                .position(|field| field == name)
                .unwrap_or_else(|| {
                    fields.push(name.into());
                    fields.len() - 1
                })
        };
        let cost = cost.map(&mut index_of);
        let mut entry = |Entry { key, value }: &Entry| {
            let source = match String::from_utf8_lossy(value) {
                text if text.starts_with('=') => ValueSource::Fixed(value.slice(1..)),
                name if key == "remote_address" => ValueSource::Address(index_of(&name)),
                name => ValueSource::Field(index_of(&name)),
            };
            (key.clone(), source)
        };
        let descriptors = recipes
            .iter()
            .map(|recipe| recipe.iter().map(&mut entry).collect())
            .collect();
        Self {
            fields,
            cost,
            descriptors,
        }
    }

    /// Writes the cost, and then each entry's length and value. Returns whether there is a call at all: as in Envoy,
    /// a missing value or cost drops its descriptor.
    pub(super) fn pack(&self, values: &[Option<Cow<str>>], packed: &mut Vec<u8>) -> bool {
        let cost = self.cost.map_or(Some(1.0), |field| {
            values[field].as_ref()?.parse::<f64>().ok()
        });
        let Some(cost) = cost.filter(|&cost| cost >= 0.0) else {
            return false;
        };
        packed.clear();
        packed.put_u64_le(cost as u64);
        let mut any_whole = false;
        for descriptor in &self.descriptors {
            let mut whole = true;
            for (_, source) in descriptor {
                let value = match *source {
                    ValueSource::Fixed(_) => continue,
                    ValueSource::Field(field) => values[field].as_deref().map(Cow::from),
                    ValueSource::Address(field) => values[field].as_deref().map(|text| {
                        canonical_address(text.as_bytes()).map_or(text.into(), Cow::from)
                    }),
                };
                whole &= value.is_some();
                packed.put_u32_le(value.as_ref().map_or(ABSENT, |value| value.len() as u32));
                packed.put_slice(value.unwrap_or_default().as_bytes());
            }
            any_whole |= whole;
        }
        any_whole
    }

    /// Replaces `descriptors` by those of a call that `pack` wrote.
    pub(super) fn unpack(&self, mut packed: Bytes, descriptors: &mut Vec<Descriptor>) {
        descriptors.clear();
        let cost = packed.get_u64_le();
        for recipe in &self.descriptors {
            let mut entries = Vec::with_capacity(recipe.len());
            for (key, source) in recipe {
                let value = match source {
                    ValueSource::Fixed(text) => Some(text.clone()),
                    _ => Some(packed.get_u32_le())
                        .filter(|&length| length != ABSENT)
                        .map(|n| packed.split_to(n as usize)),
                };
                entries.extend(value.map(|value| Entry {
                    key: key.clone(),
                    value,
                }));
            }
            if entries.len() == recipe.len() {
                descriptors.push(Descriptor::new(entries, Intent::Charge, cost));
            }
        }
    }
}

/// ISO 8601, or a number since 1970. Its size tells seconds from milli-, micro- and nanoseconds for any time from 1973.
pub(super) fn time_of(text: &str) -> Option<Millis> {
    let Ok(number) = text.parse::<f64>() else {
        return parse_time(text);
    };
    let millis = match number {
        ..1e11 => (number * 1e6).round() / 1e3,
        ..1e14 => number,
        ..1e17 => number / 1e3,
        _ => (number / 1e3).round() / 1e3,
    };
    (0.0..=LAST_TIME)
        .contains(&millis)
        .then_some(millis as Millis)
}
