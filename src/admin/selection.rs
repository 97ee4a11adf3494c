//! How the routes that list things are told which, and how many.

use crate::http_api::subject::{ApiError, Query};
use crate::metrics::rule_name;
use crate::rules::Rule;

const MAX_PAGE_SIZE: usize = 10_000;
const MAX_FILTER_WORDS: usize = 64;
/// Longer text of a rule's is cut before it is searched or sent, because one key may be on the path of every rule.
pub(crate) const MAX_TEXT_BYTES: usize = 200;

pub(crate) fn page_size(query: &mut Query, default: usize) -> Result<usize, ApiError> {
    let size = query
        .take("page_size")?
        .map_or(Some(default), |size| size.parse().ok());
    let size = size.filter(|size| (1..=MAX_PAGE_SIZE).contains(size));
    size.ok_or_else(|| ApiError::field("page_size", format!("must be from 1 to {MAX_PAGE_SIZE}")))
}

/// A filter: words that must all be found, in any letter case.
pub(crate) struct Words(Vec<String>);

impl Words {
    pub(crate) fn new(filter: &str) -> Result<Self, ApiError> {
        let words: Vec<_> = filter.split_whitespace().map(str::to_lowercase).collect();
        if words.len() > MAX_FILTER_WORDS {
            return Err(ApiError::field(
                "filter",
                format!("holds at most {MAX_FILTER_WORDS} words"),
            ));
        }
        Ok(Self(words))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// It takes no more of the texts than it needs.
    pub(crate) fn are_in(&self, texts: impl IntoIterator<Item = String>) -> bool {
        let (mut missing, mut texts): (Vec<_>, _) = (self.0.iter().collect(), texts.into_iter());
        while !missing.is_empty() {
            let Some(text) = texts.next().map(|text| text.to_lowercase()) else {
                return false;
            };
            missing.retain(|word| !text.contains(*word));
        }
        true
    }
}

/// `domain` and `rule`. An empty one selects all.
pub(crate) struct Narrowing {
    pub domain: Option<String>,
    rule: Option<String>,
}

impl Narrowing {
    pub(crate) fn take_from(query: &mut Query) -> Result<Self, ApiError> {
        let mut take = |name| {
            query
                .take(name)
                .map(|text| text.filter(|text| !text.is_empty()))
        };
        Ok(Self {
            domain: take("domain")?,
            rule: take("rule")?,
        })
    }

    pub(crate) fn admits(&self, domain: &str, rule: Option<&str>) -> bool {
        self.domain.as_ref().is_none_or(|own| own == domain)
            && self.rule.as_deref().is_none_or(|own| Some(own) == rule)
    }
}

/// A rule's name in the metrics, cut if it is long.
pub(crate) fn name_of(rule: &Rule) -> String {
    cut(&rule_name(rule), MAX_TEXT_BYTES)
}

pub(crate) fn cut(text: &str, max_bytes: usize) -> String {
    format!(
        "{}{}",
        &text[..text.floor_char_boundary(max_bytes)],
        if text.len() > max_bytes { "…" } else { "" }
    )
}
