//! An override as operators see it, and as it is stored: one line of JSON with a format version.
//!
//! Version 1 is one limit of 32 bits for one subject. Whatever fits that is written in it, so that
//! a replica which knows only version 1 applies it too. The rest is version 2, which such a replica
//! passes over and leaves in place.

use serde::{Deserialize, Serialize};

use crate::model::{Algorithm, Align, Entry, Millis, RateLimit, ValueDigest, Window};
use crate::overrides::{Amendment, Cover, Coverage, Effect, Override, Respelling, SubjectId};
use crate::rules::RuleSet;

/// The end of the year 9999, after which a time cannot be written as a date.
const LAST_TIME: Millis = 253_402_300_799_999;

pub(crate) type Covers = Vec<(String, Cover<String>)>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub id: SubjectId,
    pub revision: u64,
    pub domain: String,
    pub entries: Covers,
    /// Whether `entries` has digests in place of values.
    pub hashed: bool,
    pub effect: Effect,
    pub reason: Option<String>,
    pub set_at: Millis,
    pub expires_at: Option<Millis>,
}

/// An effect, field by field, as the store and the API both write it.
#[derive(Clone, Debug, Default, Deserialize, Serialize, utoipa::ToSchema)]
pub(crate) struct Terms {
    /// Null if the rule's stays.
    pub algorithm: Option<String>,
    /// Hits per window. Null with `scale` or `shadow`.
    pub limit: Option<u64>,
    /// What a token bucket holds, if that was set.
    pub burst: Option<u64>,
    /// Null if the rule's stays.
    pub window_seconds: Option<u64>,
    /// Present if only this limit of the rule is changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_name: Option<String>,
    /// Present if the rule's limits are multiplied by this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
    /// Present, and true, if the subject is counted but never denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shadow: Option<bool>,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    v: u32,
    id: String,
    revision: u64,
    domain: String,
    entries: Vec<(String, StoredCover)>,
    hashed: bool,
    #[serde(flatten)]
    terms: Terms,
    set_at: Millis,
    expires_at: Option<Millis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

/// `"alice"`, `{"cidr": "10.0.0.0/8"}` or `null`.
#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum StoredCover {
    Value(String),
    Range { cidr: String },
    Any,
}

impl Record {
    /// An override that starts now and lasts until it is removed. With `hash`, it keeps only
    /// digests of the values.
    pub(crate) fn new(domain: &str, entries: &Covers, hash: bool, effect: Effect) -> Self {
        Self {
            id: id_of(domain, entries),
            revision: 0,
            domain: domain.into(),
            entries: shown_entries(entries, hash),
            hashed: hash,
            effect,
            reason: None,
            set_at: super::now(),
            expires_at: None,
        }
    }

    pub(crate) fn is_wide(&self) -> bool {
        self.entries
            .iter()
            .any(|(_, cover)| cover.value().is_none())
    }

    /// Whether it denies everything.
    pub(crate) fn blocks(&self) -> bool {
        let Terms { limit, scale, .. } = Terms::of(&self.effect);
        limit == Some(0) || scale == Some(0.0)
    }

    pub(crate) fn coverage(&self) -> Coverage {
        coverage_of(&self.domain, &self.entries, self.hashed)
    }

    /// Whether it can be applied and shown. The id of one subject cannot be worked out from digests
    /// of its values.
    pub(crate) fn is_sound(&self) -> bool {
        let named = !self.is_wide() || self.id == self.coverage().id();
        named && self.set_at.max(self.expires_at.unwrap_or(0)) <= LAST_TIME
    }

    pub(crate) fn applied(&self) -> Override {
        let wide = self.is_wide().then(|| self.coverage());
        Override {
            id: self.id,
            wide,
            effect: self.effect.clone(),
            expires_at: self.expires_at,
        }
    }

    /// `None` unless it is for one subject, whose values are known, and which these rules spell
    /// otherwise.
    pub(super) fn respelling(&self, rules: &RuleSet) -> Option<Respelling> {
        let stored = exact_entries(&self.entries).filter(|_| !self.hashed)?;
        let today = rules.subject(self.domain.as_bytes(), &stored);
        (today != stored).then(|| (SubjectId::of(self.domain.as_bytes(), &today), self.id))
    }

    pub(super) fn is_live(&self, now: Millis) -> bool {
        self.expires_at.is_none_or(|expiry| now < expiry)
    }

    pub(super) fn version(&self) -> u32 {
        match self.effect {
            Effect::Replace(limit)
                if !self.is_wide()
                    && limit.requests_per_unit.max(limit.capacity()) <= u32::MAX.into() =>
            {
                1
            }
            _ => 2,
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let Self {
            id,
            revision,
            domain,
            entries,
            hashed,
            effect,
            reason,
            set_at,
            expires_at,
        } = self.clone();
        let entries = entries.into_iter().map(|(key, cover)| match cover {
            Cover::Value(value) => (key, StoredCover::Value(value)),
            Cover::Range(range) => (
                key,
                StoredCover::Range {
                    cidr: range.to_string(),
                },
            ),
            Cover::Any => (key, StoredCover::Any),
        });
        let v = self.version();
        let id = id.to_string();
        let entries = entries.collect();
        let terms = Terms::of(&effect);
        let stored = Stored {
            v,
            id,
            revision,
            domain,
            entries,
            hashed,
            terms,
            set_at,
            expires_at,
            reason,
        };
        // Strings and numbers always serialize.
        serde_json::to_vec(&stored).unwrap_or_default()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let Stored {
            v,
            id,
            revision,
            domain,
            entries,
            hashed,
            terms,
            set_at,
            expires_at,
            reason,
        } = serde_json::from_slice(bytes).ok()?;
        let entries = entries.into_iter().map(|(key, cover)| match cover {
            StoredCover::Value(value) => Some((key, Cover::Value(value))),
            StoredCover::Range { cidr } => Some((key, Cover::Range(cidr.parse().ok()?))),
            StoredCover::Any => Some((key, Cover::Any)),
        });
        let id = id.parse().ok()?;
        let entries = entries.collect::<Option<_>>()?;
        let effect = terms.effect()?;
        let record = Self {
            id,
            revision,
            domain,
            entries,
            hashed,
            effect,
            reason,
            set_at,
            expires_at,
        };
        (v == record.version() && record.is_sound()).then_some(record)
    }
}

impl Terms {
    pub(crate) fn of(effect: &Effect) -> Self {
        match effect {
            Effect::Replace(limit) => Self {
                algorithm: Some(limit.meter.algorithm.name().into()),
                limit: Some(limit.requests_per_unit),
                burst: limit.burst,
                window_seconds: Some(limit.meter.window.seconds()),
                ..Self::default()
            },
            Effect::Amend(amendment) => Self {
                algorithm: amendment.algorithm.map(|algorithm| algorithm.name().into()),
                limit: Some(amendment.requests_per_unit),
                burst: amendment.burst,
                window_seconds: amendment.window.map(Window::seconds),
                limit_name: Some(amendment.name.clone()),
                ..Self::default()
            },
            Effect::Scale(factor) => Self {
                scale: Some(*factor),
                ..Self::default()
            },
            Effect::Shadow => Self {
                shadow: Some(true),
                ..Self::default()
            },
        }
    }

    /// `None` if the fields make no effect.
    pub(crate) fn effect(self) -> Option<Effect> {
        let algorithm = match &self.algorithm {
            Some(name) => Some(
                Algorithm::ALL
                    .into_iter()
                    .find(|algorithm| algorithm.name() == name)?,
            ),
            None => None,
        };
        let window = match self.window_seconds {
            Some(seconds) => Some(Window::of_seconds(seconds, Align::Epoch)?),
            None => None,
        };
        match (self.limit, self.limit_name, self.scale, self.shadow) {
            (Some(hits), None, None, None) => {
                let limit = RateLimit {
                    burst: self.burst,
                    ..RateLimit::new(algorithm?, hits, window?)
                };
                limit.check().is_ok().then_some(Effect::Replace(limit))
            }
            (Some(requests_per_unit), Some(name), None, None) => Some(Effect::Amend(Amendment {
                name,
                requests_per_unit,
                algorithm,
                window,
                burst: self.burst,
            })),
            (None, None, Some(factor), None) => (factor >= 0.0).then_some(Effect::Scale(factor)),
            (None, None, None, Some(true)) => Some(Effect::Shadow),
            _ => None,
        }
    }
}

/// The subject's own entries, unless some cover more than a value.
fn exact_entries(entries: &Covers) -> Option<Vec<Entry>> {
    entries
        .iter()
        .map(|(key, cover)| Some(Entry::new(key, cover.value()?)))
        .collect()
}

pub(crate) fn id_of(domain: &str, entries: &Covers) -> SubjectId {
    match exact_entries(entries) {
        Some(entries) => SubjectId::of(domain.as_bytes(), &entries),
        None => coverage_of(domain, entries, false).id(),
    }
}

/// Entries as they may be stored and logged. A range stays as it is, since it cannot be matched by
/// its digest.
pub(crate) fn shown_entries(entries: &Covers, hash: bool) -> Covers {
    let shown = |value: &String| {
        if hash {
            ValueDigest::of(value.as_bytes()).to_string()
        } else {
            value.clone()
        }
    };
    entries
        .iter()
        .map(|(key, cover)| (key.clone(), cover.map(shown)))
        .collect()
}

fn coverage_of(domain: &str, entries: &Covers, hashed: bool) -> Coverage {
    let digest = |text: &String| {
        ValueDigest::parse(text)
            .filter(|_| hashed)
            .unwrap_or_else(|| ValueDigest::of(text.as_bytes()))
    };
    let entries = entries
        .iter()
        .map(|(key, cover)| (key.clone(), cover.map(digest)));
    Coverage {
        domain: domain.into(),
        entries: entries.collect(),
    }
}
