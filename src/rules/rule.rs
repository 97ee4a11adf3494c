//! A compiled rule: all that deciding a call needs once a descriptor has reached it.
//!
//! A [`Rule`] has its limits, and one [`Step`] for each node on its path through the tree. The
//! steps say what each entry is counted by: its value, its network under `ip_prefix`, the rule's
//! own pattern under `share_threshold`, or nothing under `counted: false`.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use ipnet::IpNet;

use super::{OnDeny, Place, address};
use crate::model::{Counted, Entry, Millis, RateLimit, Share, ShownValue, Window};

/// A node of the tree that has a `rate_limit` or `rate_limits`.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    /// The rule's index in its `RuleSet`.
    pub id: usize,
    pub domain: Arc<str>,
    /// The nodes from the domain's root to this one. A descriptor that reaches the rule has one
    /// entry for each.
    pub path: Vec<Arc<Step>>,
    /// Empty means `unlimited: true`.
    pub limits: Vec<NamedLimit>,
    /// Whether the limits came from a `rate_limits` list, which is all-or-nothing within itself.
    pub listed: bool,
    /// The names of the limits that this rule switches off in the same call.
    pub replaces: Vec<Bytes>,
    pub shadow_mode: bool,
    pub quota_mode: bool,
    pub detailed_metric: bool,
    pub metadata: Option<serde_json::Map<String, serde_json::Value>>,
    /// The rule's own `on_deny`, or else that of its document.
    pub on_deny: Option<Arc<OnDeny>>,
    pub place: Place,
}

/// One limit of a rule, with the settings that its counter does not depend on.
#[derive(Clone, Debug)]
pub(crate) struct NamedLimit {
    pub limit: RateLimit,
    /// UTF-8, possibly empty, and safe inside a quoted header value: Envoy copies it there
    /// unchecked.
    pub name: Bytes,
    /// How long a hold lasts if it is never settled. For `concurrent`, it is the meter's window
    /// too.
    pub max_hold: Window,
    /// The waits after a key's first, second and later violations. Never empty.
    pub lockout: Option<Arc<[Millis]>>,
    /// Whether a hold that is settled at a cost of 0 clears the count and the violations.
    pub clear_on_success: bool,
    /// The shares of the limit at which a count is announced, in rising order. Never empty.
    pub notify_at: Option<Arc<[Share]>>,
    /// Whether it is only tried beside the rule's other limits, and denies nothing.
    pub shadow_mode: bool,
    /// For a shadow limit with the meter of an enforced one, which needs a counter of its own.
    pub counts_apart: bool,
}

/// One node on the way to a rule.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub key: String,
    pub selector: Selector,
    pub share_threshold: bool,
    /// False if the value only picks the limits, and is no part of a counter's key.
    pub is_counted: bool,
    pub ip_prefix: Option<IpPrefix>,
    pub value_to_metric: bool,
}

/// Which values of its key a node accepts, with the text as the rule spells it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Selector {
    Any,
    Exact(String),
    Wildcard(String),
    /// In canonical form.
    Cidr(String),
    Regex(String),
}

impl Selector {
    /// Empty for a bare key.
    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Any => "",
            Self::Exact(text) | Self::Wildcard(text) | Self::Cidr(text) | Self::Regex(text) => text,
        }
    }
}

/// The prefix lengths by which addresses are counted. In a rule, at most 32 and 128.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IpPrefix {
    pub v4: u8,
    pub v6: u8,
}

impl IpPrefix {
    pub(super) fn length_for(self, network: &IpNet) -> u8 {
        if network.addr().is_ipv4() {
            self.v4
        } else {
            self.v6
        }
    }
}

impl Rule {
    /// Its steps, such as `plan=pro, user`, with secret values in their short form.
    pub(crate) fn path_text(&self) -> String {
        let steps: Vec<_> = self.path.iter().map(ToString::to_string).collect();
        steps.join(", ")
    }

    /// Whether it has a `concurrent` limit.
    pub(crate) fn has_slots(&self) -> bool {
        self.limits
            .iter()
            .any(|named| !named.limit.meter.algorithm.is_rate())
    }

    /// What each entry of a descriptor that reached this rule is counted by.
    pub(crate) fn counted<'a>(
        &'a self,
        entries: &'a [Entry],
    ) -> impl Iterator<Item = (&'a [u8], Counted<'a>)> {
        self.path
            .iter()
            .zip(entries)
            .map(|(step, entry)| (&entry.key[..], step.counted(entry.value.expose())))
    }

    /// Like `counted`, but ignores `share_threshold` and `counted: false`, so that it tells clients
    /// apart.
    pub(crate) fn clients<'a>(
        &'a self,
        entries: &'a [Entry],
    ) -> impl Iterator<Item = (&'a [u8], Counted<'a>)> {
        self.path
            .iter()
            .zip(entries)
            .map(|(step, entry)| (&entry.key[..], step.client(entry.value.expose())))
    }

    /// Applies `counted: false` to entries that are counted in another way than the rule's own.
    pub(crate) fn without_uncounted<'a>(
        &'a self,
        entries: impl Iterator<Item = (&'a [u8], Counted<'a>)>,
    ) -> impl Iterator<Item = (&'a [u8], Counted<'a>)> {
        self.path.iter().zip(entries).map(|(step, (key, counted))| {
            if step.is_counted {
                (key, counted)
            } else {
                (key, Counted::Uncounted)
            }
        })
    }

    pub(crate) fn reads_address(&self, key: &[u8]) -> bool {
        self.path
            .iter()
            .any(|step| step.key.as_bytes() == key && step.address_prefix().is_some())
    }

    /// The entries of a descriptor that reached this rule, with one text for each address that the
    /// rule reads.
    pub(crate) fn canonical<'e>(&self, entries: &'e [Entry]) -> Cow<'e, [Entry]> {
        let mut canonical = Cow::Borrowed(entries);
        for (index, (step, entry)) in self.path.iter().zip(entries).enumerate() {
            let text = step
                .address_prefix()
                .and_then(|_| address::canonical_address(entry.value.expose()));
            if let Some(text) = text.filter(|text| text != entry.value.expose()) {
                canonical.to_mut()[index].value = text.into();
            }
        }
        canonical
    }
}

impl Step {
    fn counted<'a>(&'a self, value: &'a [u8]) -> Counted<'a> {
        if !self.is_counted {
            return Counted::Uncounted;
        }
        if self.share_threshold {
            let kind = match self.selector {
                Selector::Cidr(_) => 'c',
                Selector::Regex(_) => 'r',
                Selector::Any | Selector::Exact(_) | Selector::Wildcard(_) => '*',
            };
            return Counted::Pattern {
                kind,
                text: self.selector.text(),
            };
        }
        self.client(value)
    }

    fn client<'a>(&self, value: &'a [u8]) -> Counted<'a> {
        let network = self.address_prefix().and_then(|prefix| {
            let client = address::client_network(value)?;
            IpNet::new(
                client.addr(),
                prefix.length_for(&client).min(client.prefix_len()),
            )
            .ok()
        });
        network.map_or(Counted::Value(value), |network| {
            Counted::Network(network.trunc())
        })
    }

    /// `None` unless this step reads its values as addresses. In a range, each whole address is one
    /// client.
    fn address_prefix(&self) -> Option<IpPrefix> {
        self.ip_prefix
            .or(matches!(self.selector, Selector::Cidr(_)).then_some(IpPrefix { v4: 32, v6: 128 }))
    }
}

/// `key`, `key=value`, `key in range` or `key ~ regex`, unescaped.
impl Step {
    /// The selector's text, or its short form if it may spell out a secret.
    pub(crate) fn shown_selector(&self) -> ShownValue<'_> {
        let text = self.selector.text().as_bytes();
        match self.selector {
            Selector::Exact(_) | Selector::Regex(_) => ShownValue::new(self.key.as_bytes(), text),
            Selector::Any | Selector::Wildcard(_) | Selector::Cidr(_) => ShownValue::Plain(text),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let relation = match self.selector {
            Selector::Any => "",
            Selector::Exact(_) | Selector::Wildcard(_) => "=",
            Selector::Cidr(_) => " in ",
            Selector::Regex(_) => " ~ ",
        };
        write!(f, "{}{relation}{}", self.key, self.shown_selector())
    }
}
