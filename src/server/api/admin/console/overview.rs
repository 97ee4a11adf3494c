//! What the console polls: the store's health, the last reload, and one page of rules with their counts.
//!
//! Counts are totals since the start, which the page turns into rates. A reply's size does not grow with the rules.

use std::cmp::Reverse;
use std::ops::AddAssign;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::metrics::Series;
use crate::model::Align;
use crate::rules::{NamedLimit, Rule, Selector, Step};
use crate::runtime::ActiveRules;
use crate::server::api::Context;
use crate::server::api::health::StoreHealth;
use crate::server::api::subject::Problem;

const PAGE_RULES: usize = 100;
/// Longer text is cut before it is searched or sent, because one key may be on the path of every rule.
const MAX_TEXT_BYTES: usize = 200;
const MAX_ERROR_BYTES: usize = 16 << 10;
const MAX_FILTER_WORDS: usize = 8;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Selection {
    /// Words that must all be in a rule's domain or path, in any letter case.
    filter: String,
    order: Order,
    page: usize,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    #[default]
    File,
    Busiest,
    MostDenied,
}

#[derive(Serialize)]
pub(super) struct Overview {
    version: &'static str,
    store: StoreHealth,
    reload: Option<LastReload>,
    counts: Counts,
    /// Descriptors that reached no rule.
    unmatched: u64,
    #[serde(flatten)]
    listing: Listing,
}

#[derive(Serialize)]
struct LastReload {
    age_seconds: u64,
    error: Option<String>,
}

#[derive(Default, Serialize)]
struct Listing {
    total: usize,
    matching: usize,
    page: usize,
    pages: usize,
    rules: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    domain: String,
    path: Vec<Node>,
    /// Empty if unlimited.
    limits: Vec<RowLimit>,
    shadow_mode: bool,
    quota_mode: bool,
    place: String,
    counts: Counts,
}

#[derive(Serialize)]
struct Node {
    key: String,
    selector: &'static str,
    value: String,
}

#[derive(Serialize)]
struct RowLimit {
    algorithm: &'static str,
    limit: u64,
    window_seconds: u64,
    burst: Option<u64>,
    align: Option<&'static str>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Counts {
    allowed: u64,
    denied: u64,
    shadow: u64,
}

impl AddAssign<&Series> for Counts {
    fn add_assign(&mut self, series: &Series) {
        self.allowed += series.allowed.get();
        self.denied += series.denied.get();
        self.shadow += series.shadow.get();
    }
}

impl Selection {
    /// Takes time in proportion to the rules.
    pub(super) fn overview(&self, context: &Context) -> Result<Overview, Problem> {
        let words: Vec<String> = self.filter.split_whitespace().map(str::to_lowercase).collect();
        if words.len() > MAX_FILTER_WORDS {
            return Err(Problem::field("filter", format!("holds at most {MAX_FILTER_WORDS} words")));
        }
        let engine = context.worker.engine();
        let all_series = engine.metrics().series().snapshot();
        let mut counts = Counts::default();
        all_series.iter().for_each(|series| counts += series);
        Ok(Overview {
            version: env!("CARGO_PKG_VERSION"),
            store: context.health.store(),
            reload: engine.metrics().last_reload().map(|reload| LastReload {
                age_seconds: SystemTime::now().duration_since(reload.at).unwrap_or_default().as_secs(),
                error: reload.error.map(|error| cut(&error, MAX_ERROR_BYTES)),
            }),
            counts,
            unmatched: all_series.iter().map(|series| series.unmatched.get() + series.unknown_domain.get()).sum(),
            listing: engine.rules().map(|rules| self.listing(&rules, &words, &all_series)).unwrap_or_default(),
        })
    }

    fn listing(&self, rules: &ActiveRules, words: &[String], all_series: &[Arc<Series>]) -> Listing {
        // With `detailed_metric`, a rule's decisions are counted in series named after values.
        let mut by_value = HashMap::<(&str, &str), Counts>::default();
        for series in all_series {
            if let Some(owner) = &series.folds_into {
                *by_value.entry((&series.domain, owner)).or_default() += series;
            }
        }
        let counts_of = |rule| {
            rules.series(rule).map_or_else(Counts::default, |own| {
                let mut counts = by_value.get(&(&*own.domain, &*own.rule)).copied().unwrap_or_default();
                counts += own;
                counts
            })
        };

        let all = rules.set().rules();
        let mut matching: Vec<_> =
            all.iter().filter(|rule| mentions(rule, words)).map(|rule| (rule, counts_of(rule))).collect();
        match self.order {
            Order::File => {}
            Order::Busiest => matching.sort_by_key(|(_, each)| Reverse(each.allowed + each.denied + each.shadow)),
            Order::MostDenied => matching.sort_by_key(|(_, each)| Reverse((each.denied, each.shadow))),
        }
        let pages = matching.len().div_ceil(PAGE_RULES);
        let page = self.page.min(pages.saturating_sub(1));
        let rows = matching.iter().skip(page * PAGE_RULES).take(PAGE_RULES).map(|&(rule, counts)| row(rule, counts));
        Listing { total: all.len(), matching: matching.len(), page, pages, rules: rows.collect() }
    }
}

fn mentions(rule: &Rule, words: &[String]) -> bool {
    if words.is_empty() {
        return true;
    }
    let mut text = start(&rule.domain, MAX_TEXT_BYTES).to_owned();
    for step in &rule.path {
        text.extend([" ", start(&step.key, MAX_TEXT_BYTES), "=", start(step.selector.text(), MAX_TEXT_BYTES)]);
    }
    let text = text.to_lowercase();
    words.iter().all(|word| text.contains(word))
}

fn row(rule: &Rule, counts: Counts) -> Row {
    Row {
        domain: cut(&rule.domain, MAX_TEXT_BYTES),
        path: rule.path.iter().map(|step| node(step)).collect(),
        limits: rule.limits.iter().map(row_limit).collect(),
        shadow_mode: rule.shadow_mode,
        quota_mode: rule.quota_mode,
        place: rule.place.to_string(),
        counts,
    }
}

fn node(step: &Step) -> Node {
    let selector = match step.selector {
        Selector::Any => "any",
        Selector::Exact(_) => "exact",
        Selector::Wildcard(_) => "wildcard",
        Selector::Cidr(_) => "cidr",
        Selector::Regex(_) => "regex",
    };
    Node { key: cut(&step.key, MAX_TEXT_BYTES), selector, value: cut(step.selector.text(), MAX_TEXT_BYTES) }
}

fn row_limit(NamedLimit { limit, .. }: &NamedLimit) -> RowLimit {
    RowLimit {
        algorithm: limit.meter.algorithm.name(),
        limit: limit.requests_per_unit,
        window_seconds: limit.meter.window.seconds(),
        burst: limit.burst,
        align: match limit.meter.window.align() {
            Align::Epoch => None,
            Align::FirstHit => Some("first_hit"),
            Align::Calendar => Some("calendar"),
        },
    }
}

fn start(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

fn cut(text: &str, max_bytes: usize) -> String {
    format!("{}{}", start(text, max_bytes), if text.len() > max_bytes { "…" } else { "" })
}
