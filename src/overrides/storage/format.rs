//! An override as it is stored: one line of JSON, whose field `v` is the format's version.
//!
//! | Version | Holds |
//! | --- | --- |
//! | 1 | A plain limit of 32 bits, for one subject |
//! | 2 | Any other `limit`, a `scale` or `shadow`, for any scope |
//! | 3 | Any override. A scope may have several. |
//!
//! All three are read, and overrides are written in version 3. The release before this one reads
//! only the first two, so a scope also gets a copy of one override for it: see [`super::page`].

use std::time::{Duration, UNIX_EPOCH};

use humantime::{format_rfc3339_millis, parse_rfc3339};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::model::{Algorithm, Align, Anchor, Meter, Millis, RateLimit, Window};
use crate::overrides::{Amendment, Cover, Effect, LimitRef, Override, Scope, TopUp, UndatedPeriod};

pub(super) const VERSION: u32 = 3;
/// The end of the year 9999, after which a time cannot be written as a date.
const LAST_TIME: Millis = 253_402_300_799_999;

/// An override's effect, field by field, as both the store and the API write it.
#[derive(Clone, Debug, Default, Deserialize, Serialize, utoipa::ToSchema)]
pub(crate) struct Terms {
    /// Null if the rule's stays.
    pub algorithm: Option<String>,
    /// Hits per window; 0 for a block. Null unless it sets a limit.
    pub limit: Option<u64>,
    /// What a token bucket holds, if that was set.
    pub burst: Option<u64>,
    /// Null if the rule's stays.
    pub window_seconds: Option<u64>,
    /// Present if only this limit of the rule is changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_name: Option<String>,
    /// The window that the rule gave that limit, by which it is found if it is renamed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule_window_seconds: Option<u64>,
    /// Present if the rule's limits are multiplied by this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
    /// Present if this many are added to the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub add: Option<u64>,
    /// Present with `add`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    /// Present until the billing period of an `add` has its first cost. The anchor of that call
    /// then sets `expires_at`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undated_period: Option<PeriodTerms>,
    /// Present, and true, if the subjects are counted but never denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shadow: Option<bool>,
    /// Present, and true, for a block.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block: Option<bool>,
    /// Present, and true, if the block covers every descriptor that contains its entries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub everywhere: Option<bool>,
    /// Present, and true, if the subjects pass a wider block.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exempt: Option<bool>,
    /// Present if the subjects' billing periods start at this date and time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anchor: Option<String>,
}

/// The billing period with which a top-up ends.
#[derive(Clone, Debug, Deserialize, Serialize, utoipa::ToSchema)]
pub(crate) struct PeriodTerms {
    /// A time within it.
    #[schema(format = DateTime)]
    holds: String,
    /// The latest that it can end.
    #[schema(format = DateTime)]
    ends_by: String,
}

impl PeriodTerms {
    fn of(period: UndatedPeriod) -> Self {
        let text = |time| format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(time));
        Self {
            holds: text(period.holds).to_string(),
            ends_by: text(period.ends_by).to_string(),
        }
    }

    fn period(&self) -> Option<UndatedPeriod> {
        let time = |text: &str| {
            let since_epoch = parse_rfc3339(text).ok()?.duration_since(UNIX_EPOCH).ok()?;
            Some(since_epoch.as_millis() as Millis)
        };
        Some(UndatedPeriod {
            holds: time(&self.holds)?,
            ends_by: time(&self.ends_by)?,
        })
    }
}

impl Terms {
    pub(crate) fn of(source: &Override) -> Self {
        let mut terms = Self {
            exempt: source.exempt.then_some(true),
            anchor: source.anchor.map(|anchor| anchor.to_string()),
            ..Self::default()
        };
        match &source.effect {
            Effect::Block { meter, everywhere } => {
                terms.set_limit(0, *meter);
                terms.block = Some(true);
                terms.everywhere = everywhere.then_some(true);
            }
            Effect::Replace(limit) => {
                terms.set_limit(limit.requests_per_unit, limit.meter);
                terms.burst = limit.burst;
            }
            Effect::Amend(amendment) => {
                terms.algorithm = amendment.algorithm.map(|algorithm| algorithm.name().into());
                terms.limit = Some(amendment.requests_per_unit);
                terms.burst = amendment.burst;
                terms.window_seconds = amendment.window.map(Window::seconds);
            }
            Effect::Scale(factor) => terms.scale = Some(*factor),
            Effect::Add(top_up) => {
                terms.add = Some(top_up.amount);
                terms.reference = Some(top_up.reference.clone());
                terms.undated_period = top_up.undated.map(PeriodTerms::of);
            }
            Effect::Shadow => terms.shadow = Some(true),
            Effect::Exempt | Effect::Anchor => {}
        }
        if let Some(target) = source.effect.target() {
            terms.limit_name = Some(target.name.clone()).filter(|name| !name.is_empty());
            terms.rule_window_seconds = target.window_seconds;
        }
        terms
    }

    fn set_limit(&mut self, hits: u64, meter: Meter) {
        self.algorithm = Some(meter.algorithm.name().into());
        self.limit = Some(hits);
        self.window_seconds = Some(meter.window.seconds());
    }

    pub(crate) fn is_exempt(&self) -> bool {
        self.exempt == Some(true)
    }

    pub(crate) fn anchor(&self) -> Option<Anchor> {
        self.anchor.as_ref()?.parse().ok()
    }

    /// `None` if the fields make no effect.
    pub(crate) fn effect(&self) -> Option<Effect> {
        if self.anchor.is_some() && self.anchor().is_none() {
            return None;
        }
        let algorithm = match &self.algorithm {
            Some(name) => Some(Algorithm::NAMED.into_iter().find(|it| it.name() == name)?),
            None => None,
        };
        let window = match self.window_seconds {
            Some(seconds) => Some(Window::of_seconds(seconds, Align::Epoch)?),
            None => None,
        };
        let target = LimitRef {
            name: self.limit_name.clone().unwrap_or_default(),
            window_seconds: self.rule_window_seconds,
        };
        let effect = match (self.limit, self.scale, self.add, self.shadow) {
            (Some(hits), None, None, None) if !target.name.is_empty() => {
                Effect::Amend(Box::new(Amendment {
                    target,
                    requests_per_unit: hits,
                    algorithm,
                    window,
                    burst: self.burst,
                }))
            }
            (Some(0), None, None, None) if !self.is_exempt() => Effect::Block {
                meter: Meter::new(algorithm?, window?),
                everywhere: self.everywhere == Some(true),
            },
            (Some(hits @ 1..), None, None, None) => {
                let plain = RateLimit::new(algorithm?, hits, window?);
                let limit = RateLimit {
                    burst: self.burst,
                    ..plain
                };
                limit.check().ok()?;
                Effect::Replace(limit)
            }
            (None, Some(factor @ 0.0..), None, None) => Effect::Scale(factor),
            (None, None, Some(amount), None) => {
                let reference = self.reference.clone()?;
                let undated = match &self.undated_period {
                    Some(terms) => Some(terms.period()?),
                    None => None,
                };
                Effect::Add(Box::new(TopUp {
                    target,
                    amount,
                    reference,
                    undated,
                }))
            }
            (None, None, None, Some(true)) => Effect::Shadow,
            (None, None, None, None) if self.anchor.is_some() => Effect::Anchor,
            (None, None, None, None) if self.is_exempt() => Effect::Exempt,
            _ => return None,
        };
        (effect.is_block() || self.block != Some(true)).then_some(effect)
    }
}

#[derive(Deserialize, Serialize)]
struct Json {
    v: u32,
    /// The id of the scope.
    id: String,
    revision: u64,
    domain: String,
    entries: Vec<(String, JsonCover)>,
    hashed: bool,
    #[serde(flatten)]
    terms: Terms,
    set_at: Millis,
    expires_at: Option<Millis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    set: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    set_by: Option<Box<str>>,
    /// In a copy, the revision of its original.
    #[serde(skip_serializing_if = "Option::is_none")]
    copy_of: Option<u64>,
}

/// `"alice"`, `{"cidr": "10.0.0.0/8"}` or `null`.
#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum JsonCover {
    Value(String),
    Range { cidr: String },
    Any,
}

/// What a stored line is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Current,
    /// An override in version 1 or 2.
    Legacy,
    /// A copy, in version 1 or 2, of the override with this revision.
    CopyOf(u64),
}

pub(super) struct Decoded {
    pub value: Override,
    pub kind: Kind,
    /// The field `revision`, which for the older versions is not that of `value`.
    pub stored_revision: u64,
}

/// `None` for a line that could not be applied or shown. It may be of a later version.
pub(super) fn decode(line: &[u8]) -> Option<Decoded> {
    let json: Json = serde_json::from_slice(line).ok()?;
    let mut entries = Vec::with_capacity(json.entries.len());
    for (key, cover) in json.entries {
        let cover = match cover {
            JsonCover::Value(value) => Cover::Value(value),
            JsonCover::Range { cidr } => Cover::Range(cidr.parse().ok()?),
            JsonCover::Any => Cover::Any,
        };
        entries.push((key, cover));
    }
    let mut value = Override {
        scope_id: json.id.parse().ok()?,
        scope: Scope {
            domain: json.domain,
            entries: entries.into(),
            hashed: json.hashed,
        },
        effect: json.terms.effect()?,
        exempt: json.terms.is_exempt(),
        anchor: json.terms.anchor(),
        expires_at: json.expires_at,
        set: json.set,
        revision: json.revision,
        set_at: json.set_at,
        set_by: json.set_by,
        reason: json.reason,
    };
    let kind = if json.v == VERSION {
        Kind::Current
    } else if Some(json.v) == legacy_version(&value) {
        // Those versions count revisions from 1, where this one starts from the time.
        value.revision = json.revision.max(json.set_at);
        json.copy_of.map_or(Kind::Legacy, Kind::CopyOf)
    } else {
        return None;
    };
    let has_its_id = !value.scope.is_wide() || value.scope_id == value.scope.id();
    let has_dates = value.set_at.max(value.expires_at.unwrap_or(0)) <= LAST_TIME;
    (has_its_id && has_dates).then_some(Decoded {
        value,
        kind,
        stored_revision: json.revision,
    })
}

pub(super) fn encode(value: &Override) -> Vec<u8> {
    Json::of(value).into_line()
}

/// For an export, which has each override as it is stored.
pub(crate) fn to_json(value: &Override) -> Box<RawValue> {
    serde_json::value::to_raw_value(&Json::of(value)).expect("an override is plain JSON")
}

pub(crate) fn from_json(json: &RawValue) -> Option<Override> {
    Some(decode(json.get().as_bytes())?.value)
}

/// A copy for the previous release, if that can express the override. Of a scope's lines, it
/// applies the one with the highest `revision` and the latest `set_at`.
pub(super) fn encode_copy(original: &Override, revision: u64, set_at: Millis) -> Option<Vec<u8>> {
    let copy = Json {
        v: legacy_version(original)?,
        revision,
        set_at,
        set: None,
        set_by: None,
        copy_of: Some(original.revision),
        ..Json::of(original)
    };
    Some(copy.into_line())
}

/// The one version in which the previous release reads an override, if it can.
pub(super) fn legacy_version(value: &Override) -> Option<u32> {
    let largest = match &value.effect {
        Effect::Block { .. } => 0,
        Effect::Replace(limit) if limit.meter.is_billing_period() => return None,
        Effect::Replace(limit) => limit.requests_per_unit.max(limit.capacity()),
        Effect::Amend(_) | Effect::Scale(_) | Effect::Shadow => return Some(2),
        Effect::Add(_) | Effect::Exempt | Effect::Anchor => return None,
    };
    Some(if value.scope.is_wide() || largest > u32::MAX.into() {
        2
    } else {
        1
    })
}

impl Json {
    fn of(value: &Override) -> Self {
        let entries = value.scope.entries.iter().map(|(key, cover)| {
            let cover = match cover {
                Cover::Value(value) => JsonCover::Value(value.clone()),
                Cover::Range(range) => JsonCover::Range {
                    cidr: range.to_string(),
                },
                Cover::Any => JsonCover::Any,
            };
            (key.clone(), cover)
        });
        Self {
            v: VERSION,
            id: value.scope_id.to_string(),
            revision: value.revision,
            domain: value.scope.domain.clone(),
            entries: entries.collect(),
            hashed: value.scope.hashed,
            terms: Terms::of(value),
            set_at: value.set_at,
            expires_at: value.expires_at,
            reason: value.reason.clone(),
            set: value.set.clone(),
            set_by: value.set_by.clone(),
            copy_of: None,
        }
    }

    fn into_line(self) -> Vec<u8> {
        // Strings and numbers always serialize.
        let mut line = serde_json::to_vec(&self).unwrap_or_default();
        line.shrink_to_fit();
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = concat!(
        r#"{"v":1,"id":"a42ce52ee932c68061ae2ad272d8a9d3","revision":2,"domain":"shop","#,
        r#""entries":[["user","alice"]],"hashed":false,"algorithm":"token_bucket","limit":5,"#,
        r#""burst":9,"window_seconds":60,"set_at":1700000000000,"expires_at":1700003600000}"#,
    );
    const VERSION_2: &str = concat!(
        r#"{"v":2,"id":"7ddb926258f1bd830396dae6cda37dba","revision":0,"domain":"shop","#,
        r#""entries":[["user","alice"],["ip",{"cidr":"10.0.0.0/8"}],["path",null]],"#,
        r#""hashed":false,"algorithm":null,"limit":5,"burst":null,"window_seconds":null,"#,
        r#""limit_name":"daily","set_at":7,"expires_at":null,"reason":"why"}"#,
    );
    const VERSION_3: &str = concat!(
        r#"{"v":3,"id":"a42ce52ee932c68061ae2ad272d8a9d3","revision":8,"domain":"shop","#,
        r#""entries":[["user","alice"]],"hashed":false,"algorithm":null,"limit":null,"#,
        r#""burst":null,"window_seconds":null,"limit_name":"daily","rule_window_seconds":86400,"#,
        r#""add":5,"reference":"order 1","set_at":7,"expires_at":9,"set":"plans","set_by":"ann"}"#,
    );

    fn alice() -> Scope {
        Scope::new(
            "shop".into(),
            [("user".into(), Cover::Value("alice".into()))],
        )
    }

    fn read(line: &str) -> Option<(Override, Kind)> {
        decode(line.as_bytes()).map(|decoded| (decoded.value, decoded.kind))
    }

    #[test]
    fn version_1_is_read() {
        let window = Window::of_seconds(60, Align::Epoch).unwrap();
        let limit = RateLimit {
            burst: Some(9),
            ..RateLimit::new(Algorithm::TokenBucket, 5, window)
        };
        let expected = Override {
            revision: 1_700_000_000_000,
            expires_at: Some(1_700_003_600_000),
            ..Override::new(alice(), Effect::Replace(limit), 1_700_000_000_000)
        };
        assert_eq!(expected.scope_id.page(), 656);
        assert_eq!(read(VERSION_1), Some((expected, Kind::Legacy)));

        let (block, _) = read(&VERSION_1.replace(r#""limit":5"#, r#""limit":0"#)).unwrap();
        assert_eq!(
            block.effect,
            Effect::Block {
                meter: limit.meter,
                everywhere: false
            }
        );
    }

    #[test]
    fn version_2_is_read() {
        let entries = [
            ("user".into(), Cover::Value("alice".into())),
            ("ip".into(), Cover::Range("10.0.0.0/8".parse().unwrap())),
            ("path".into(), Cover::Any),
        ];
        let effect = Effect::Amend(Box::new(Amendment {
            target: LimitRef {
                name: "daily".into(),
                window_seconds: None,
            },
            requests_per_unit: 5,
            algorithm: None,
            window: None,
            burst: None,
        }));
        let expected = Override {
            revision: 7,
            reason: Some("why".into()),
            ..Override::new(Scope::new("shop".into(), entries), effect, 7)
        };
        assert_eq!(
            expected
                .scope
                .clone()
                .with_hashed_values(crate::model::Hashed::ALL)
                .id(),
            expected.scope_id
        );
        assert_eq!(read(VERSION_2), Some((expected, Kind::Legacy)));
        assert_eq!(read(&VERSION_2.replace("alice", "bob")), None);
    }

    #[test]
    fn version_3_is_these_bytes() {
        let target = LimitRef {
            name: "daily".into(),
            window_seconds: Some(86_400),
        };
        let top_up = TopUp {
            target,
            amount: 5,
            reference: "order 1".into(),
            undated: None,
        };
        let value = Override {
            revision: 8,
            expires_at: Some(9),
            set: Some("plans".into()),
            set_by: Some("ann".into()),
            ..Override::new(alice(), Effect::Add(Box::new(top_up)), 7)
        };
        assert_eq!(String::from_utf8(encode(&value)).unwrap(), VERSION_3);
        assert_eq!(read(VERSION_3), Some((value, Kind::Current)));
    }

    #[test]
    fn a_copy_has_the_version_that_the_previous_release_expects() {
        for (hits, start) in [(u64::from(u32::MAX), r#"{"v":1,"#), (1 << 32, r#"{"v":2,"#)] {
            let limit = RateLimit::new(
                Algorithm::FixedWindow,
                hits,
                Window::of_seconds(86_400, Align::Epoch).unwrap(),
            );
            let value = Override {
                revision: 4,
                ..Override::new(alice(), Effect::Replace(limit), 1)
            };
            let copy = String::from_utf8(encode_copy(&value, 5, 1).unwrap()).unwrap();
            assert!(copy.starts_with(start), "{copy}");
            let (read, kind) = read(&copy).unwrap();
            assert_eq!((read.effect, kind), (value.effect, Kind::CopyOf(4)));
        }
    }

    #[test]
    fn a_line_that_could_not_be_applied_or_shown_is_not_read() {
        for (from, to) in [
            (r#""v":1"#, r#""v":2"#),
            (r#""v":1"#, r#""v":4"#),
            ("token_bucket", "leaky_bucket"),
            ("token_bucket", "sliding_log"),
            (r#""window_seconds":60"#, r#""window_seconds":0"#),
            ("1700003600000", "18446744073709551615"),
        ] {
            assert_eq!(read(&VERSION_1.replace(from, to)), None, "{to}");
        }
    }
}
