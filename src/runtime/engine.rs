//! What the workers of a process share: settings, the current rules, overrides, metrics and the local counters.

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use foldhash::HashMap;

use super::advice::Advice;
use super::unmatched::Sampler;
use crate::algorithm::table::Table;
use crate::counters::Local;
use crate::decide::Behaviour;
use crate::metrics::{Metrics, Series};
use crate::overrides::Overrides;
use crate::rules::{Rule, RuleSet};
use crate::store::{Clock, MemoryStore};

/// Up to this many rules, each has its series from the start, so that its first hits show as an increase.
const MAX_EAGER_SERIES: usize = 1000;

pub(crate) struct Engine {
    behaviour: Behaviour,
    rules: ArcSwapOption<ActiveRules>,
    overrides: Overrides,
    metrics: Arc<Metrics>,
    /// What `memory://` stands for.
    memory: Arc<MemoryStore>,
    pub(super) local: Arc<Local>,
    pub clock: Clock,
    pub(super) unmatched: Sampler,
}

impl Engine {
    pub(crate) fn new(behaviour: Behaviour, memory: Arc<MemoryStore>) -> Arc<Self> {
        let local = Arc::new(Local::new(memory.max_keys(), behaviour.replicas));
        let (rules, overrides, metrics, unmatched) = Default::default();
        Arc::new(Self {
            behaviour,
            rules,
            overrides,
            metrics,
            clock: memory.clock().clone(),
            memory,
            local,
            unmatched,
        })
    }

    pub(crate) fn behaviour(&self) -> &Behaviour {
        &self.behaviour
    }

    pub(crate) fn metrics(&self) -> &Arc<Metrics> {
        &self.metrics
    }

    /// All the counters in this process.
    pub(crate) fn tables(&self) -> [&Table; 2] {
        [self.memory.table(), self.local.table()]
    }

    pub(crate) fn overrides(&self) -> &Overrides {
        &self.overrides
    }

    /// `None` until the first rules are set.
    pub(crate) fn rules(&self) -> Option<Arc<ActiveRules>> {
        self.rules.load_full()
    }

    /// Returns the rules that were replaced. Whoever drops them last frees them, which for a large set takes
    /// too long for a worker.
    pub(crate) fn set_rules(&self, set: RuleSet) -> Option<Arc<ActiveRules>> {
        let series = self.metrics.series();
        series.keep_only(&set);
        let active = ActiveRules {
            series: set.rules().iter().map(|_| OnceLock::new()).collect(),
            advice: set.rules().iter().map(|_| Advice::default()).collect(),
            domains: set
                .domains()
                .map(|each| (each.name().as_bytes().into(), series.of_domain(each.name())))
                .collect(),
            set,
        };
        if active.series.len() <= MAX_EAGER_SERIES {
            active
                .set
                .rules()
                .iter()
                .for_each(|rule| _ = active.series_of(rule, &self.metrics));
        }
        self.rules.swap(Some(Arc::new(active)))
    }
}

/// One version of the rules, with their metric series bound so that a call looks up no label.
pub(crate) struct ActiveRules {
    set: RuleSet,
    series: Box<[OnceLock<Arc<Series>>]>,
    domains: HashMap<Box<[u8]>, Arc<Series>>,
    pub(super) advice: Box<[Advice]>,
}

impl ActiveRules {
    pub(crate) fn set(&self) -> &RuleSet {
        &self.set
    }

    /// A rule's own series, if it has one yet.
    pub(crate) fn series(&self, rule: &Rule) -> Option<&Arc<Series>> {
        self.series[rule.id].get()
    }

    pub(super) fn series_of(&self, rule: &Rule, metrics: &Metrics) -> &Arc<Series> {
        self.series[rule.id].get_or_init(|| metrics.series().of_rule(rule))
    }

    pub(super) fn series_of_domain(&self, domain: &[u8]) -> Option<&Arc<Series>> {
        self.domains.get(domain)
    }
}
