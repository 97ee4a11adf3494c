//! One override: its effect, and the id that tells it from the others of its scope.
//!
//! A scope has at most one override in each slot. The slot is a digest of the override's kind, the
//! limit that it names, whether it expires and the set that it belongs to. So a block never
//! replaces a plan, and a raise for an hour never replaces a permanent limit.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use super::scope::{Scope, ScopeId, add_text, truncated};
use crate::model::{Algorithm, Anchor, Meter, Millis, RateLimit, Window};
use crate::rules::{NamedLimit, Rule, RuleSet};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Override {
    /// The id of `scope` before any of its values were hashed.
    pub scope_id: ScopeId,
    pub scope: Scope,
    pub effect: Effect,
    /// Whether its subjects pass a block of a wider scope.
    pub exempt: bool,
    /// Where its subjects' billing periods start.
    pub anchor: Option<Anchor>,
    pub expires_at: Option<Millis>,
    /// The name of the set that it belongs to.
    pub set: Option<Box<str>>,
    /// Grows with each change in its scope. It is 0 until the override is stored.
    pub revision: u64,
    pub set_at: Millis,
    /// The caller of the admin API who set it. Older formats do not say.
    pub set_by: Option<Box<str>>,
    pub reason: Option<Box<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Effect {
    /// Denies every call.
    Block {
        /// The algorithm and window that denials report.
        meter: Meter,
        /// Whether it covers every descriptor that contains its entries.
        everywhere: bool,
    },
    /// One limit, which is not 0, in place of the rule's.
    Replace(RateLimit),
    /// Changes one limit of the rule, which keeps its counter.
    Amend(Box<Amendment>),
    /// Multiplies every limit. The factor is finite, and not negative.
    Scale(f64),
    Add(Box<TopUp>),
    /// Counts, and denies nobody.
    Shadow,
    /// Changes no limit. It is the effect of an override that is only `exempt`.
    Exempt,
    /// The same for an override that has only an `anchor`.
    Anchor,
}

/// New numbers for one limit. What is `None` stays as the rule has it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Amendment {
    pub target: LimitRef,
    pub requests_per_unit: u64,
    pub algorithm: Option<Algorithm>,
    pub window: Option<Window>,
    pub burst: Option<u64>,
}

/// An amount that is added to one limit.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TopUp {
    pub target: LimitRef,
    pub amount: u64,
    /// The caller's own id for it, such as an order number, which makes a retry harmless.
    pub reference: String,
    /// Present if it was to end with a billing period that had no dates yet.
    pub undated: Option<UndatedPeriod>,
}

/// A billing period with no cost in it, whose dates still follow the anchor. So its top-up ends by
/// each call's anchor, and `expires_at` is a guess, until a first cost has fixed the dates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct UndatedPeriod {
    /// A time within it.
    pub holds: Millis,
    /// No anchor makes it end later.
    pub ends_by: Millis,
}

/// Names one limit of a rule, in a way that survives a rename.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LimitRef {
    /// Empty for the only limit of a rule.
    pub name: String,
    /// [`LimitRef::window_of`] the limit when the override was set, if that told it from the rest.
    pub window_seconds: Option<u64>,
}

impl LimitRef {
    /// The length of a limit's window, or 0 for a `concurrent` limit.
    pub(crate) fn window_of(limit: &RateLimit) -> u64 {
        if limit.meter.algorithm.is_rate() {
            limit.meter.window.seconds()
        } else {
            0
        }
    }

    /// The index of the limit with this name, or else of the only enforced one with this window.
    pub(crate) fn find(&self, rule: &Rule) -> Option<usize> {
        if let Some(index) = self.find_by_name(rule) {
            return Some(index);
        }
        let window = self.window_seconds?;
        let has_window = |&index: &usize| {
            let named = &rule.limits[index];
            !named.shadow_mode && Self::window_of(&named.limit) == window
        };
        let mut candidates = (0..rule.limits.len()).filter(has_window);
        let first = candidates.next()?;
        candidates.next().is_none().then_some(first)
    }

    pub(crate) fn find_by_name(&self, rule: &Rule) -> Option<usize> {
        if self.name.is_empty() {
            return (rule.limits.len() == 1).then_some(0);
        }
        rule.limits
            .iter()
            .position(|named| Self::name_of(named) == self.name)
    }

    /// Whether the name is one that [`Self::name_of`] makes from a limit's size.
    pub(crate) fn goes_by_size(&self) -> bool {
        let is_number = |text: &str| text.parse::<u64>().is_ok();
        match self.name.split_once("-per-") {
            Some((hits, window)) => {
                is_number(hits) && window.strip_suffix('s').is_some_and(is_number)
            }
            None => self.name.strip_suffix("-in-flight").is_some_and(is_number),
        }
    }

    /// A limit's `name`, or else one made from its size, such as `100-per-60s`.
    pub(crate) fn name_of(named: &NamedLimit) -> Cow<'_, str> {
        let hits = named.limit.requests_per_unit;
        match Self::window_of(&named.limit) {
            _ if !named.name.is_empty() => String::from_utf8_lossy(&named.name),
            0 => format!("{hits}-in-flight").into(),
            seconds => format!("{hits}-per-{seconds}s").into(),
        }
    }
}

impl Effect {
    /// The one limit that it changes, if it does not apply to all.
    pub(crate) fn target(&self) -> Option<&LimitRef> {
        match self {
            Self::Amend(amendment) => Some(&amendment.target),
            Self::Add(top_up) => Some(&top_up.target),
            _ => None,
        }
    }

    /// The algorithm and window that it asks for in place of the rule's, if it asks for either.
    pub(super) fn own_meter(&self) -> Option<(Option<Algorithm>, Option<Window>)> {
        let meter = match self {
            Self::Replace(limit) => (Some(limit.meter.algorithm), Some(limit.meter.window)),
            Self::Amend(amendment) => (amendment.algorithm, amendment.window),
            _ => return None,
        };
        (meter != (None, None)).then_some(meter)
    }

    pub(crate) fn is_block(&self) -> bool {
        matches!(self, Self::Block { .. })
    }

    pub(crate) fn is_everywhere(&self) -> bool {
        matches!(
            self,
            Self::Block {
                everywhere: true,
                ..
            }
        )
    }

    /// Whether it is a block, or takes a limit to 0.
    pub(crate) fn denies_everything(&self) -> bool {
        match self {
            Self::Block { .. } => true,
            Self::Amend(amendment) => amendment.requests_per_unit == 0,
            Self::Scale(factor) => *factor == 0.0,
            _ => false,
        }
    }
}

impl Override {
    /// A permanent override. The scope's values must not be hashed yet.
    pub(crate) fn new(scope: Scope, effect: Effect, now: Millis) -> Self {
        Self {
            scope_id: scope.id(),
            scope,
            exempt: effect == Effect::Exempt,
            effect,
            anchor: None,
            expires_at: None,
            set: None,
            revision: 0,
            set_at: now,
            set_by: None,
            reason: None,
        }
    }

    pub(crate) fn id(&self) -> OverrideId {
        let kind = match &self.effect {
            Effect::Block {
                everywhere: false, ..
            } => "block",
            Effect::Block {
                everywhere: true, ..
            } => "block everywhere",
            Effect::Replace(_) | Effect::Amend(_) | Effect::Scale(_) => "limit",
            Effect::Add(_) => "add",
            Effect::Shadow => "shadow",
            Effect::Exempt => "exempt",
            Effect::Anchor => "anchor",
        };
        let limit = self.effect.target().map_or("", |target| &target.name);
        let variant = match &self.effect {
            Effect::Add(top_up) => &top_up.reference,
            _ if self.expires_at.is_some() => "expiring",
            _ => "permanent",
        };
        let mut hasher = Sha256::new();
        for text in [
            kind,
            limit,
            variant,
            self.set.as_deref().unwrap_or_default(),
        ] {
            add_text(&mut hasher, text.as_bytes());
        }
        OverrideId {
            scope: self.scope_id,
            slot: u64::from_be_bytes(truncated(hasher)),
        }
    }

    /// Whether it was set for one subject of which only digests were known. Calls do not have its
    /// id, so they find it as they find a wide one.
    pub(super) fn was_set_by_digests(&self) -> bool {
        self.scope.hashed && !self.scope.is_wide() && self.scope_id == self.scope.id_by_digests()
    }

    pub(super) fn is_found_by_id(&self) -> bool {
        !self.scope.is_wide() && !self.was_set_by_digests()
    }

    pub(crate) fn undated_period(&self) -> Option<UndatedPeriod> {
        match &self.effect {
            Effect::Add(top_up) => top_up.undated,
            _ => None,
        }
    }

    /// Orders overrides by when they were set. The dating of a top-up raises only its revision.
    pub(crate) fn recency(&self) -> (Millis, u64) {
        (self.set_at, self.revision)
    }

    /// The same top-up, once its period is known to end at this time.
    pub(crate) fn dated(&self, end: Millis) -> Self {
        let mut dated = self.clone();
        dated.expires_at = Some(end);
        if let Effect::Add(top_up) = &mut dated.effect {
            top_up.undated = None;
        }
        dated
    }

    /// When it can no longer apply to any call.
    pub(crate) fn end(&self) -> Option<Millis> {
        let ends_by = self.undated_period().map_or(0, |period| period.ends_by);
        self.expires_at.map(|expiry| expiry.max(ends_by))
    }

    pub(crate) fn is_live(&self, now: Millis) -> bool {
        self.end().is_none_or(|end| now < end)
    }

    pub(super) fn has_expired(&self, now: Millis) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }

    /// Whether both say the same, whoever set them and whenever.
    pub(crate) fn is_equivalent_to(&self, other: &Self) -> bool {
        self.scope == other.scope
            && self.effect == other.effect
            && self.exempt == other.exempt
            && self.anchor == other.anchor
            && self.expires_at == other.expires_at
            && self.reason == other.reason
    }

    /// Whether it names a limit that no rule of its subjects has, so that it does nothing.
    pub(crate) fn is_orphaned(&self, rules: &RuleSet) -> bool {
        let Some(target) = self
            .effect
            .target()
            .filter(|target| !target.name.is_empty())
        else {
            return false;
        };
        let reached = self.scope.rules_reached(rules);
        reached.iter().all(|rule| target.find(rule).is_none())
    }
}

/// Written as the scope's id, a hyphen and 16 hex digits. Ids of one scope sort together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct OverrideId {
    pub scope: ScopeId,
    slot: u64,
}

impl fmt::Display for OverrideId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}", self.scope, self.slot)
    }
}

impl FromStr for OverrideId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (scope, slot) = text.split_once('-').ok_or(())?;
        match u64::from_str_radix(slot, 16) {
            Ok(number) if slot.len() == 16 => Ok(Self {
                scope: scope.parse()?,
                slot: number,
            }),
            _ => Err(()),
        }
    }
}
