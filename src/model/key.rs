//! The name of a counter in a store: `weir:1:fw:60:shop|user=alice|path~*/img/*`.
//!
//! Distinct descriptors get distinct keys because every separator is escaped in their text. So are braces,
//! which would be a Redis Cluster hash tag, and spaces and control bytes, which Memcached forbids.
//! This layout is stored data: changing it means a new `FORMAT_VERSION`.

mod forerunner;
mod reading;

use std::fmt::Write;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::{Algorithm, Align, Meter, Unit, ValueDigest};
use forerunner::Forerunner;
pub(crate) use reading::{CountedAs, KeyParts, KeyText};

/// The version of the key layout and of the state stored under a key.
const FORMAT_VERSION: &str = "1";
const MAX_KEY_BYTES: usize = 249;
const MAX_PREFIX_BYTES: usize = 128;
/// Longer text is replaced by its digest.
const MAX_TEXT_BYTES: usize = 96;

const ESCAPED: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'%')
    .add(b'|')
    .add(b'=')
    .add(b'~')
    .add(b'#')
    .add(b'{')
    .add(b'}')
    .add(b'"');

/// Printable ASCII, shorter than 250 bytes.
#[derive(Clone, Debug, Eq)]
pub(crate) struct Key {
    text: Arc<str>,
    meter: Meter,
    forerunner: Option<Arc<str>>,
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(self.as_bytes());
    }
}

/// The text alone decides: "60 seconds" and "1 minute" name one counter.
impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Key {
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.text.as_bytes()
    }

    /// Under carry-over, the name of the count that this one starts from, without its window.
    pub(crate) fn forerunner(&self) -> Option<&str> {
        self.forerunner.as_deref()
    }

    pub(crate) fn meter(&self) -> Meter {
        self.meter
    }
}

/// What one entry of a descriptor is counted by.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Counted<'a> {
    /// Its own value.
    Value(&'a [u8]),
    /// The network that its address belongs to.
    Network(ipnet::IpNet),
    /// The pattern that it matched; `kind` keeps equal text of different kinds of pattern apart.
    Pattern { kind: char, text: &'a str },
}

#[derive(Clone, Debug)]
pub(crate) struct KeyFormat {
    /// `<prefix>:<version>:`
    namespace: String,
    hash_values: bool,
    /// The prefix of envoyproxy/ratelimit's keys, if its counts are carried over.
    pub carry_over: Option<String>,
}

impl Default for KeyFormat {
    fn default() -> Self {
        Self {
            namespace: format!("weir:{FORMAT_VERSION}:"),
            hash_values: false,
            carry_over: None,
        }
    }
}

impl KeyFormat {
    pub(crate) fn new(prefix: &str, hash_values: bool) -> Result<Self, String> {
        let prefix = percent_encode(prefix.as_bytes(), ESCAPED).to_string();
        if prefix.len() > MAX_PREFIX_BYTES {
            return Err(format!(
                "the key prefix takes {} bytes; the limit is {MAX_PREFIX_BYTES}",
                prefix.len()
            ));
        }
        Ok(Self {
            namespace: format!("{prefix}:{FORMAT_VERSION}:"),
            hash_values,
            carry_over: None,
        })
    }

    pub(crate) fn hashes_values(&self) -> bool {
        self.hash_values
    }

    /// What every stored name starts with. Counters continue it with two letters and a colon, such as `fw:`.
    pub(crate) fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Where RLQS adds up the demand on a counter in one period. It lasts for two periods and a margin.
    pub(crate) fn tally(&self, counter: &Key, period: u64) -> Key {
        let mut text = format!("{}demand:{period}:", self.namespace);
        push_digest(&mut text, counter.as_bytes());
        let window = super::Window::of_seconds(20, Align::FirstHit).unwrap_or(counter.meter.window);
        Key {
            text: text.into(),
            meter: Meter {
                algorithm: Algorithm::FixedWindow,
                window,
            },
            forerunner: None,
        }
    }

    pub(crate) fn key<'a>(
        &self,
        meter: Meter,
        domain: &[u8],
        entries: impl IntoIterator<Item = (&'a [u8], Counted<'a>)>,
    ) -> Key {
        let mut text = String::with_capacity(64);
        text.push_str(&self.namespace);
        push_meter(&mut text, meter);
        push_text(&mut text, domain, false);
        let mut forerunner = Forerunner::new(self.carry_over.as_deref(), meter, domain);
        for (key, counted) in entries {
            forerunner.push(key, counted);
            text.push('|');
            push_text(&mut text, key, false);
            match counted {
                Counted::Value(value) => {
                    text.push('=');
                    push_text(&mut text, value, self.hash_values);
                }
                Counted::Network(network) => {
                    text.push_str("~@");
                    push_text(&mut text, network.to_string().as_bytes(), self.hash_values);
                }
                Counted::Pattern {
                    kind,
                    text: pattern,
                } => {
                    text.push('~');
                    text.push(kind);
                    push_text(&mut text, pattern.as_bytes(), false);
                }
            }
        }
        if text.len() > MAX_KEY_BYTES {
            let mut tail = String::from("#");
            push_digest(&mut tail, text.as_bytes());
            text.truncate(MAX_KEY_BYTES - tail.len());
            text.push_str(&tail);
        }
        Key {
            text: text.into(),
            meter,
            forerunner: forerunner.finish(),
        }
    }

    /// The name of state that belongs to a counter but is kept apart from it: its lockout, or the estimate of a hold.
    pub(crate) fn beside(&self, counter: &Key, meter: Meter, id: u64) -> Key {
        let mut text = String::with_capacity(64);
        text.push_str(&self.namespace);
        push_meter(&mut text, meter);
        push_digest(&mut text, &[counter.as_bytes(), &id.to_le_bytes()].concat());
        Key {
            text: text.into(),
            meter,
            forerunner: None,
        }
    }
}

fn push_meter(text: &mut String, Meter { algorithm, window }: Meter) {
    text.push_str(match algorithm {
        Algorithm::FixedWindow => "fw:",
        Algorithm::SlidingLog => "sl:",
        Algorithm::SlidingCounter => "sc:",
        Algorithm::TokenBucket => "tb:",
        // Slots keep their key when `max_hold` changes, so that a reload frees none.
        Algorithm::Concurrent => return text.push_str("cc:0:"),
        Algorithm::Estimate => return text.push_str("he:"),
        Algorithm::Lockout => return text.push_str("lo:"),
    });
    let (length, suffix) = match (window.calendar_months(), window.align()) {
        (Some(months), _) => (months, "mo"),
        (None, Align::Epoch) => (window.seconds(), ""),
        (None, Align::FirstHit) => (window.seconds(), "f"),
        // Seven days start on a Thursday, and a week on a Monday.
        (None, Align::Calendar) => (
            window.seconds(),
            if window.unit() == Unit::Day { "d" } else { "c" },
        ),
    };
    text.push_str(itoa::Buffer::new().format(length));
    text.push_str(suffix);
    text.extend(
        window
            .zone()
            .into_iter()
            .flat_map(|zone| ["@", zone.name()]),
    );
    text.push(':');
}

fn push_text(text: &mut String, bytes: &[u8], secret: bool) {
    if secret || bytes.len() > MAX_TEXT_BYTES {
        push_digest(text, bytes);
    } else {
        text.extend(percent_encode(bytes, ESCAPED));
    }
}

fn push_digest(text: &mut String, bytes: &[u8]) {
    // Writing to a `String` cannot fail.
    let _ = write!(text, "{}", ValueDigest::of(bytes));
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::strategy::ValueTree;

    use super::*;
    use crate::model::{Window, Zone};
    use crate::store::contract::generate::{meter, runner};

    #[test]
    fn keys_of_format_1_stay_as_they_are() {
        let window = |unit, align| Meter {
            algorithm: Algorithm::FixedWindow,
            window: Window::new(unit, 2, align).unwrap(),
        };
        let network = Counted::Network("2001:db8::/64".parse().unwrap());
        let tokyo = Zone::named("asia/tokyo").unwrap();
        let days = window(Unit::Day, Align::Calendar);
        let cases = [
            (
                false,
                Meter {
                    window: days.window.in_zone(tokyo).unwrap(),
                    ..days
                },
                network,
                "fw:172800d@Asia/Tokyo:d|k~@2001:db8::/64",
            ),
            (
                false,
                meter(Algorithm::TokenBucket, 60),
                Counted::Value(b"a{b}\xff"),
                "tb:60:d|k=a%7Bb%7D%FF",
            ),
            (
                false,
                window(Unit::Hour, Align::FirstHit),
                network,
                "fw:7200f:d|k~@2001:db8::/64",
            ),
            (
                false,
                window(Unit::Week, Align::Calendar),
                Counted::Pattern {
                    kind: '*',
                    text: "/a*",
                },
                "fw:1209600c:d|k~*/a*",
            ),
            (
                true,
                window(Unit::Year, Align::Calendar),
                Counted::Value(b"abc"),
                "fw:24mo:d|k=#ba7816bf8f01cfea414140de5dae2223",
            ),
        ];
        for (hash_values, meter, counted, expected) in cases {
            let key = KeyFormat::new("weir", hash_values).unwrap().key(
                meter,
                b"d",
                [(&b"k"[..], counted)],
            );
            assert_eq!(key.as_str(), format!("weir:1:{expected}"));
        }
    }

    #[test]
    fn distinct_descriptors_get_distinct_short_plain_keys() {
        let long = "x".repeat(95);
        let pieces = [
            "a", "|", "=", "~", "#", ":", "%", "%7C", "{", " ", "\n", "é", &long,
        ]
        .map(String::from);
        let text = || {
            prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..3)
                .prop_map(|parts| parts.concat())
        };
        let descriptors = (text(), prop::collection::vec((text(), text()), 0..3));
        let (mut runner, mut seen) = (runner(1), HashMap::new());
        for _ in 0..20_000 {
            let descriptor = descriptors.new_tree(&mut runner).unwrap().current();
            let entries = descriptor
                .1
                .iter()
                .map(|(key, value)| (key.as_bytes(), Counted::Value(value.as_bytes())));
            let key = KeyFormat::default().key(
                meter(Algorithm::FixedWindow, 1),
                descriptor.0.as_bytes(),
                entries,
            );
            assert!(
                key.text.len() < 250
                    && key
                        .text
                        .bytes()
                        .all(|byte| byte.is_ascii_graphic() && byte != b'{')
            );
            if let Some(parts) = KeyFormat::default().read(&key.text) {
                let texts = parts
                    .entries
                    .iter()
                    .flat_map(|(key, _, value)| [key, value]);
                let originals = descriptor.1.iter().flat_map(|(key, value)| [key, value]);
                let forms = |text: &String| {
                    [
                        KeyText::Clear(text.clone().into()),
                        KeyText::Digest(ValueDigest::of(text.as_bytes())),
                    ]
                };
                assert!(
                    texts
                        .chain([&parts.domain])
                        .zip(originals.chain([&descriptor.0]))
                        .all(|(read, text)| forms(text).contains(read))
                );
            } else {
                assert_eq!(key.text.len(), MAX_KEY_BYTES);
            }
            assert_eq!(
                *seen.entry(key.text).or_insert(descriptor.clone()),
                descriptor
            );
        }
    }
}
