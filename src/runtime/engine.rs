//! What the workers of a process share: settings, the current rules, overrides, metrics, and the
//! counters of the failure policy `local`.

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use foldhash::HashMap;

use crate::algorithm::table::Table;
use crate::counters::Local;
use crate::decide::{Behaviour, Call, Habits, Planner, UnruledHabits};
use crate::metrics::{Metrics, Series};
use crate::model::{Descriptor, RateLimit, UnixTime};
use crate::overrides::Overrides;
use crate::rules::{Rule, RuleSet};
use crate::store::{Clock, MemoryStore};

/// Up to this many rules, each has its series from the start, so that its first hits show as an
/// increase.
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
    unruled_habits: UnruledHabits,
}

impl Engine {
    pub(crate) fn new(behaviour: Behaviour, memory: Arc<MemoryStore>) -> Arc<Self> {
        let local = Arc::new(Local::new(memory.max_keys(), behaviour.replicas));
        Arc::new(Self {
            behaviour,
            rules: ArcSwapOption::empty(),
            overrides: Overrides::default(),
            metrics: Arc::default(),
            clock: memory.clock().clone(),
            memory,
            local,
            unruled_habits: UnruledHabits::default(),
        })
    }

    pub(crate) fn now(&self) -> UnixTime {
        UnixTime(self.clock.now())
    }

    /// Has `plan` make a call of a domain, with this process's settings, overrides and habits.
    pub(super) fn plan(
        &self,
        rules: &ActiveRules,
        domain: &[u8],
        can_count: &(dyn Fn(&RateLimit) -> bool + Sync),
        uses_shortcuts: bool,
        plan: impl FnOnce(&Planner) -> Call,
    ) -> Call {
        plan(&Planner {
            behaviour: &self.behaviour,
            rules: rules.set(),
            overrides: &self.overrides,
            habits: &|rule, descriptor| self.habits(rules, domain, rule, descriptor),
            can_count,
            uses_shortcuts,
        })
    }

    /// The habits of a descriptor's rule, or of descriptors like it if it has none.
    pub(super) fn habits<'a>(
        &'a self,
        rules: &'a ActiveRules,
        domain: &[u8],
        rule: Option<&Rule>,
        descriptor: &Descriptor,
    ) -> &'a Habits {
        match rule {
            Some(rule) => rules.habits(rule),
            None => self.unruled_habits.of(domain, descriptor),
        }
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

    /// Returns the rules that were replaced. Whoever drops them last frees them, which for a large
    /// set takes too long for a worker.
    pub(crate) fn set_rules(&self, set: RuleSet) -> Option<Arc<ActiveRules>> {
        let series = self.metrics.series();
        series.keep_only(&set);
        let active = ActiveRules {
            series: set.rules().iter().map(|_| OnceLock::new()).collect(),
            habits: set.rules().iter().map(|_| Habits::default()).collect(),
            domains: set
                .domains()
                .map(|each| (each.name().as_bytes().into(), series.of_domain(each.name())))
                .collect(),
            set,
        };
        if active.series.len() <= MAX_EAGER_SERIES {
            for rule in active.set.rules() {
                active.series_of(rule, &self.metrics);
            }
        }
        if let Some(earlier) = self.rules() {
            active.inherit_habits(&earlier);
        }
        self.rules.swap(Some(Arc::new(active)))
    }
}

/// One version of the rules, with their metric series bound so that a call looks up no label.
pub(crate) struct ActiveRules {
    set: RuleSet,
    series: Box<[OnceLock<Arc<Series>>]>,
    domains: HashMap<Box<[u8]>, Arc<Series>>,
    habits: Box<[Habits]>,
}

impl ActiveRules {
    pub(crate) fn set(&self) -> &RuleSet {
        &self.set
    }

    pub(crate) fn habits(&self, rule: &Rule) -> &Habits {
        &self.habits[rule.id]
    }

    /// Gives each rule the habits of the rule with the same domain and path in an earlier version.
    fn inherit_habits(&self, earlier: &Self) {
        let known: HashMap<_, _> = (earlier.set.rules().iter())
            .filter(|rule| earlier.habits(rule).is_worth_keeping())
            .map(|rule| ((&rule.domain, path_of(rule)), earlier.habits(rule)))
            .collect();
        if known.is_empty() {
            return;
        }
        for rule in self.set.rules() {
            if let Some(habits) = known.get(&(&rule.domain, path_of(rule))) {
                self.habits(rule).inherit(habits);
            }
        }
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

/// What tells a rule from the others of its domain, also in another version of the rules.
pub(super) fn path_of(rule: &Rule) -> String {
    rule.path
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}
