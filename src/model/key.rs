//! The names under which a store keeps state, such as `weir:1:fw:60:shop|user=alice|path~*/img/*`.
//!
//! A counter's key is the prefix, the format version, the meter, the domain and the descriptor's
//! entries. Distinct descriptors get distinct keys because every separator is escaped in their
//! text. So are braces, which would be a Redis Cluster hash tag, and spaces and control bytes,
//! which Memcached forbids. This layout is stored data: changing it means a new `FORMAT_VERSION`.

use std::fmt::Write;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::predecessor::extend_stem;
use super::{Algorithm, Align, CountedAs, GoKeys, HoldId, Meter, Predecessor, Unit, ValueDigest};

/// The version of the key layout and of the state stored under a key.
const FORMAT_VERSION: &str = "1";
pub(super) const MAX_KEY_BYTES: usize = 249;
const MAX_PREFIX_BYTES: usize = 128;
/// Longer text is replaced by its digest.
const MAX_TEXT_BYTES: usize = 96;

/// The last entry in the key of a shadow limit that would otherwise share an enforced one's.
pub(crate) const SHADOW_ENTRY: (&[u8], Counted) = (b"weir.shadow", Counted::Uncounted);

pub(super) const SLOTS: &str = "cc:0:";
pub(super) const LOCKOUT: &str = "lo:";
const LOCKOUT_MARKER: &str = "ln:";
pub(super) const MARKS: &str = "nm:";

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

/// What is stored under a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StateKind {
    /// The count of a rate.
    Counter(Meter),
    /// The slots of a `concurrent` limit.
    Slots,
    /// What the holds of one id were charged on one counter.
    Estimates,
    /// A subject's violations of one limit.
    Lockout,
    /// Three numbers that are changed by compare-and-swap.
    Register,
    /// The demand that RLQS proxies have reported for one counter.
    Demand,
    /// The shares of one limit that `notify_at` has announced for a subject.
    Marks,
}

impl From<Meter> for StateKind {
    fn from(meter: Meter) -> Self {
        if meter.algorithm.is_rate() {
            Self::Counter(meter)
        } else {
            Self::Slots
        }
    }
}

/// Printable ASCII, shorter than 250 bytes.
#[derive(Clone)]
pub(crate) struct Key {
    text: Arc<str>,
    kind: StateKind,
    predecessors: Option<Arc<[Predecessor]>>,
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

impl Eq for Key {}

impl Key {
    pub(super) fn new(text: &str, kind: StateKind) -> Self {
        Self {
            text: text.into(),
            kind,
            predecessors: None,
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.text.as_bytes()
    }

    /// Where its subject was counted before.
    pub(crate) fn predecessors(&self) -> &[Predecessor] {
        self.predecessors.as_deref().unwrap_or_default()
    }

    /// Adds to its predecessors.
    pub(crate) fn with_predecessors(mut self, mut more: Vec<Predecessor>) -> Self {
        if !more.is_empty() {
            more.extend_from_slice(self.predecessors());
            self.predecessors = Some(more.into());
        }
        self
    }

    pub(crate) fn without_predecessors(&self) -> Self {
        Self {
            text: self.text.clone(),
            kind: self.kind,
            predecessors: None,
        }
    }

    /// Whether it is a lockout, or a counter whose window is an hour or more. Those are carried
    /// across edits, put back after a loss of data, and exported.
    pub(crate) fn is_long(&self) -> bool {
        match self.kind {
            StateKind::Counter(meter) => meter.is_long(),
            kind => kind == StateKind::Lockout,
        }
    }

    pub(crate) fn kind(&self) -> StateKind {
        self.kind
    }

    /// `None` unless this is the counter of a rate.
    pub(crate) fn meter(&self) -> Option<Meter> {
        match self.kind {
            StateKind::Counter(meter) => Some(meter),
            _ => None,
        }
    }
}

/// What one entry of a descriptor is counted by.
#[derive(Clone, Copy)]
#[cfg_attr(test, derive(Debug))]
pub(crate) enum Counted<'a> {
    /// Its own value.
    Value(&'a [u8]),
    /// The network that its address belongs to.
    Network(ipnet::IpNet),
    /// A value, or its network, of which only the digest is known.
    Digest {
        digest: ValueDigest,
        is_network: bool,
    },
    /// The pattern that it matched; `kind` keeps equal text of different kinds of pattern apart.
    Pattern { kind: char, text: &'a str },
    /// Nothing, under `counted: false`. Its key still tells the counter from those of other rules.
    Uncounted,
}

/// Which values the store gets only the digests of.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hashed<'a> {
    /// Under `--hash-values`.
    pub all: bool,
    /// The keys that `secret` lists.
    pub keys: &'a [String],
}

impl Hashed<'_> {
    pub(crate) const ALL: Self = Self {
        all: true,
        keys: &[],
    };

    pub(crate) fn covers(self, key: &[u8]) -> bool {
        self.all || self.keys.iter().any(|secret| secret.as_bytes() == key)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct KeyFormat {
    /// `<prefix>:<version>:`
    namespace: String,
    hash_values: bool,
    /// The keys of envoyproxy/ratelimit, if its counts are carried over.
    pub carry_over: Option<Arc<GoKeys>>,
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

    /// What every stored name starts with. Counters continue it with two letters and a colon, such
    /// as `fw:`.
    pub(crate) fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Where RLQS adds up the demand on a counter in one period.
    pub(crate) fn demand_key(&self, counter: &Key, period: u64) -> Key {
        let mut text = format!("{}demand:{period}:", self.namespace);
        push_digest(&mut text, counter.as_bytes());
        Key::new(&text, StateKind::Demand)
    }

    /// What is hashed in a domain whose `secret` lists these keys.
    pub(crate) fn hashed<'a>(&self, keys: &'a [String]) -> Hashed<'a> {
        let all = self.hash_values;
        Hashed { all, keys }
    }

    /// The key of a limit's counter, or of its slots, in a domain with no `secret`.
    pub(crate) fn key<'a>(
        &self,
        meter: Meter,
        domain: &[u8],
        entries: impl IntoIterator<Item = (&'a [u8], Counted<'a>)>,
    ) -> Key {
        self.key_with(self.hashed(&[]), meter, domain, entries)
    }

    pub(crate) fn key_with<'a>(
        &self,
        hashed: Hashed,
        meter: Meter,
        domain: &[u8],
        entries: impl IntoIterator<Item = (&'a [u8], Counted<'a>)>,
    ) -> Key {
        let mut text = String::with_capacity(64);
        text.push_str(&self.namespace);
        push_meter(&mut text, meter);
        push_text(&mut text, domain, false);
        let go_keys = self.carry_over.as_ref();
        let mut go_stem = go_keys.and_then(|keys| keys.start_stem(meter, domain));
        for (key, counted) in entries {
            go_stem = go_stem.and_then(|stem| extend_stem(stem, key, counted));
            text.push('|');
            push_text(&mut text, key, false);
            match counted {
                Counted::Value(value) => {
                    text.push('=');
                    push_text(&mut text, value, hashed.covers(key));
                }
                Counted::Network(network) => {
                    text.push_str("~@");
                    push_text(
                        &mut text,
                        network.to_string().as_bytes(),
                        hashed.covers(key),
                    );
                }
                Counted::Digest { digest, is_network } => {
                    text.push_str(if is_network { "~@" } else { "=" });
                    text.push_str(&digest.to_string());
                }
                Counted::Pattern {
                    kind,
                    text: pattern,
                } => {
                    text.push('~');
                    text.push(kind);
                    push_text(&mut text, pattern.as_bytes(), false);
                }
                Counted::Uncounted => text.push_str("~-"),
            }
        }
        shorten(&mut text);
        // The Go service refuses a request that is not UTF-8, so it has no count for one.
        let go_stem = go_stem.and_then(|stem| String::from_utf8(stem).ok());
        let predecessor = go_stem
            .zip(go_keys)
            .map(|(stem, keys)| Predecessor::GoService {
                stem,
                window: meter.window,
                keys: keys.clone(),
            });
        Key {
            text: text.into(),
            kind: meter.into(),
            predecessors: predecessor.map(|predecessor| Arc::from([predecessor])),
        }
    }

    /// Where the estimate of a hold on a counter is kept.
    pub(crate) fn estimate_key(&self, counter: &Key, id: HoldId) -> Key {
        self.derived_key("he:", counter, id.0, StateKind::Estimates)
    }

    /// Where the lockout of a counter is kept. Shadow mode has one of its own, so that nobody is
    /// locked out for what they did before the limit was enforced.
    pub(crate) fn lockout_key(&self, counter: &Key, shadow: bool) -> Key {
        self.derived_key(LOCKOUT, counter, shadow.into(), StateKind::Lockout)
    }

    /// Where the marks of a counter are kept. Of its meter only the window's length goes in, and of
    /// each value its digest. So an edit that carries the count finds them again.
    pub(crate) fn marks_key(&self, counter: &Key, window_seconds: u64, number: usize) -> Key {
        let mut identity = format!("{window_seconds}:{number}:");
        match self.read(counter.as_str()) {
            Some(parts) => {
                identity += &parts.domain.digest().to_string();
                for (key, counted_as, value) in &parts.entries {
                    let is_pattern = u8::from(*counted_as == CountedAs::Pattern);
                    identity += &format!("{}{is_pattern}{}", key.digest(), value.digest());
                }
            }
            // It was too long, and has lost its end.
            None => identity += counter.as_str(),
        }
        let mut text = format!("{}{MARKS}", self.namespace);
        push_digest(&mut text, identity.as_bytes());
        Key::new(&text, StateKind::Marks)
    }

    /// The key that makes a lockout findable, since its own key is a digest. It is the counter's
    /// key under the tag `ln:`, and holds a copy of the lockout. `None` if that is too long.
    pub(crate) fn lockout_marker(&self, counter: &Key) -> Option<Key> {
        let rest = counter.as_str().strip_prefix(&self.namespace)?;
        let text = format!("{}{LOCKOUT_MARKER}{rest}", self.namespace);
        (text.len() <= MAX_KEY_BYTES).then(|| Key::new(&text, StateKind::Lockout))
    }

    /// What the key of every such marker starts with.
    pub(crate) fn marker_prefix(&self) -> String {
        format!("{}{LOCKOUT_MARKER}", self.namespace)
    }

    /// The name of the counter that a stored name marks a lockout of, if it is such a marker.
    pub(crate) fn marked_counter(&self, name: &str) -> Option<String> {
        let rest = name
            .strip_prefix(&self.namespace)?
            .strip_prefix(LOCKOUT_MARKER)?;
        Some(format!("{}{rest}", self.namespace))
    }

    fn derived_key(&self, tag: &str, counter: &Key, number: u64, kind: StateKind) -> Key {
        let mut text = String::with_capacity(64);
        text.push_str(&self.namespace);
        text.push_str(tag);
        push_digest(
            &mut text,
            &[counter.as_bytes(), &number.to_le_bytes()].concat(),
        );
        Key::new(&text, kind)
    }

    /// One of the keys by which a server's loss of data is noticed.
    pub(crate) fn canary_key(&self, number: u64) -> Key {
        let text = format!("{}canary:{number}", self.namespace);
        Key::new(&text, StateKind::Register)
    }

    /// The record of what has been carried into a counter from the key named `origin`.
    pub(crate) fn follow_key(&self, origin: &str, counter: &Key) -> Key {
        self.register_key("fr:", &[counter.as_bytes(), b" ", origin.as_bytes()])
    }

    /// The record of how much an edit has moved out of the billing period of a counter that ends on
    /// a day. Without those, it says that any count has moved.
    pub(crate) fn moved_key(&self, period: Option<(&Key, u64)>) -> Key {
        match period {
            Some((key, day)) => self.register_key("mv:", &[key.as_bytes(), &day.to_le_bytes()]),
            None => self.register_key("mv:", &[]),
        }
    }

    /// The record of what has been put back into a counter after one loss of data.
    pub(crate) fn restore_key(&self, counter: &Key, loss: [u64; 2]) -> Key {
        let loss = loss.map(u64::to_le_bytes);
        self.register_key("rr:", &[counter.as_bytes(), loss.as_flattened()])
    }

    /// When a key of the Go service with a window of this length was last seen.
    pub(crate) fn go_sighting_key(&self, seconds: u64) -> Key {
        let text = format!("{}go-seen:{seconds}", self.namespace);
        Key::new(&text, StateKind::Register)
    }

    fn register_key(&self, tag: &str, parts: &[&[u8]]) -> Key {
        let mut text = format!("{}{tag}", self.namespace);
        push_digest(&mut text, &parts.concat());
        Key::new(&text, StateKind::Register)
    }
}

/// Replaces the end of a key that is too long by a digest of all of it.
pub(super) fn shorten(text: &mut String) {
    if text.len() > MAX_KEY_BYTES {
        let mut tail = String::from("#");
        push_digest(&mut tail, text.as_bytes());
        text.truncate(MAX_KEY_BYTES - tail.len());
        text.push_str(&tail);
    }
}

pub(super) fn push_meter(text: &mut String, Meter { algorithm, window }: Meter) {
    text.push_str(match algorithm {
        Algorithm::FixedWindow => "fw:",
        Algorithm::SlidingLog => "sl:",
        Algorithm::SlidingCounter => "sc:",
        Algorithm::TokenBucket => "tb:",
        Algorithm::BillingPeriod => "bp:",
        // Slots keep their key when `max_hold` changes, so that a reload frees none.
        Algorithm::Concurrent => return text.push_str(SLOTS),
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
    if let Some(zone) = window.zone() {
        text.push('@');
        text.push_str(zone.name());
    }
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
    use crate::model::{KeyText, Window, Zone};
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
                false,
                Meter::new(
                    Algorithm::BillingPeriod,
                    window(Unit::Month, Align::Epoch).window,
                ),
                Counted::Uncounted,
                "bp:2mo:d|k~-",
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
    fn derived_keys_of_format_1_stay_as_they_are() {
        let format = KeyFormat::default();
        let counter = format.key(meter(Algorithm::FixedWindow, 60), b"d", []);
        let digest =
            |number: u64| ValueDigest::of(&[b"weir:1:fw:60:d", &number.to_le_bytes()[..]].concat());
        let estimate = format.estimate_key(&counter, HoldId(7));
        assert_eq!(estimate.as_str(), format!("weir:1:he:{}", digest(7)));
        let lockout = format.lockout_key(&counter, false);
        assert_eq!(lockout.as_str(), format!("weir:1:lo:{}", digest(0)));
        let marks = format.marks_key(&counter, 60, 0);
        let identity = ValueDigest::of(format!("60:0:{}", ValueDigest::of(b"d")).as_bytes());
        assert_eq!(marks.as_str(), format!("weir:1:nm:{identity}"));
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
        let mut runner = runner(1);
        let mut seen = HashMap::new();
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
