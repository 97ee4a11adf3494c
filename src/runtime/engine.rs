//! What the workers of a process share: settings, the current rules, overrides, metrics, and the
//! counters of the failure policy `local`.

use std::iter::once;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwap, ArcSwapOption};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::data_loss::DataLoss;
use super::events::Events;
use crate::algorithm::table::Table;
use crate::counters::{Counters, Local};
use crate::decide::{
    Behaviour, Call, Habits, HabitsId, Learnt, Planner, SharedHabits, UnruledHabits,
};
use crate::edits::{EarlierRules, Generation, GenerationId, History};
use crate::metrics::{Metrics, Series};
use crate::model::{Align, Descriptor, RateLimit, Unit, UnixTime, Window};
use crate::overrides::{Overrides, Scope};
use crate::rules::{Rule, RuleSet};
use crate::seed::Seeder;
use crate::store::{Clock, MemoryStore};

/// Up to this many rules, each has its series from the start, so that its first hits show as an
/// increase.
const MAX_EAGER_SERIES: usize = 1000;

pub(crate) struct Engine {
    behaviour: Behaviour,
    pub(super) rules: ArcSwapOption<ActiveRules>,
    pub(super) history: Mutex<History>,
    /// How many imports have added to the history.
    pub(super) history_imports: AtomicU64,
    overrides: Overrides,
    metrics: Arc<Metrics>,
    events: Arc<Events>,
    /// What `memory://` stands for.
    memory: Arc<MemoryStore>,
    pub(super) local: Arc<Local>,
    pub(super) seeder: Arc<Seeder>,
    pub clock: Clock,
    pub data_loss: DataLoss,
    unruled_habits: UnruledHabits,
    /// What new rules and new shapes of descriptors start from.
    shared_habits: ArcSwap<SharedHabits>,
    /// The windows of several units that requests' own limits have had, newest first.
    multiplied_windows: ArcSwap<Vec<Window>>,
}

impl Engine {
    pub(crate) fn new(behaviour: Behaviour, memory: Arc<MemoryStore>) -> Arc<Self> {
        let metrics = Arc::<Metrics>::default();
        let events = Arc::new(Events::new(metrics.clone(), behaviour.keys.hashes_values()));
        let seeder = Arc::new(Seeder::new(behaviour.keys.clone(), behaviour.restore));
        let local = Local::new(memory.max_keys(), behaviour.replicas, seeder.clone());
        Arc::new(Self {
            behaviour,
            seeder,
            rules: ArcSwapOption::empty(),
            history: Mutex::default(),
            history_imports: AtomicU64::new(0),
            overrides: Overrides::default(),
            metrics,
            clock: memory.clock().clone(),
            data_loss: DataLoss::new(events.clone(), memory.clock().clone()),
            events,
            memory,
            local: Arc::new(local),
            unruled_habits: UnruledHabits::default(),
            shared_habits: ArcSwap::default(),
            multiplied_windows: ArcSwap::default(),
        })
    }

    /// What a new worker knows and owes: nothing yet.
    pub(super) fn new_counters(&self) -> Counters {
        Counters::new(self.local.clone(), self.seeder.clone())
    }

    pub(crate) fn now(&self) -> UnixTime {
        UnixTime(self.clock.now())
    }

    /// The windows in which a request's own limit may have counted, for the admin API to read.
    pub(crate) fn requested_windows(&self) -> Vec<Window> {
        let of_one_unit = Unit::ALL
            .into_iter()
            .filter_map(|unit| Window::new(unit, 1, Align::Epoch));
        of_one_unit
            .chain(self.multiplied_windows.load().iter().copied())
            .collect()
    }

    pub(super) fn note_requested_window(&self, window: Window) {
        const MAX_WINDOWS: usize = 64;
        if window.multiplier() > 1 && !self.multiplied_windows.load().contains(&window) {
            self.multiplied_windows.rcu(|known| {
                let others = known.iter().copied().filter(|&other| other != window);
                once(window)
                    .chain(others)
                    .take(MAX_WINDOWS)
                    .collect::<Vec<_>>()
            });
        }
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
        let earlier = rules.earlier.load();
        plan(&Planner {
            behaviour: &self.behaviour,
            rules: rules.set(),
            earlier: earlier.as_deref(),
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
            None => self.unruled_habits.of(domain, descriptor, |id| {
                let shared = self.shared_habits.load();
                shared.get(&id).copied().unwrap_or_default()
            }),
        }
    }

    /// Visits the habits of each rule, and then those of descriptors with no rule.
    pub(crate) fn visit_habits(&self, mut visit: impl FnMut(HabitsId, &Habits)) {
        let rules = self.rules();
        let of_rules = rules.iter().flat_map(|rules| rules.all_habits());
        for (id, habits) in of_rules.chain(self.unruled_habits.all()) {
            visit(id, habits);
        }
    }

    pub(crate) fn set_shared_habits(&self, shared: Arc<SharedHabits>) {
        self.shared_habits.store(shared);
    }

    /// How many processes share each limit while the store is away.
    pub(crate) fn replicas(&self) -> u32 {
        self.local.replicas()
    }

    pub(crate) fn set_replicas(&self, replicas: u32) {
        self.local.set_replicas(replicas);
    }

    pub(crate) fn behaviour(&self) -> &Behaviour {
        &self.behaviour
    }

    pub(crate) fn metrics(&self) -> &Arc<Metrics> {
        &self.metrics
    }

    pub(crate) fn events(&self) -> &Events {
        &self.events
    }

    /// All the counters in this process.
    pub(crate) fn tables(&self) -> [&Table; 2] {
        [self.memory.table(), self.local.table()]
    }

    /// A scope as it is stored and logged: with digests under `--hash-values` and `secret`.
    pub(crate) fn as_stored(&self, scope: Scope) -> Scope {
        let rules = self.rules();
        let set = rules.as_ref().map(|rules| rules.set());
        let secret = set.map_or(&[][..], |set| set.secret_keys(scope.domain.as_bytes()));
        scope.with_hashed_values(self.behaviour.keys.hashed(secret))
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
        let generation = Generation::new(&set, self.behaviour.keys.hashes_values());
        let active = ActiveRules {
            generation: generation.id,
            earlier: ArcSwapOption::empty(),
            series: set.rules().iter().map(|_| OnceLock::new()).collect(),
            habits: set.rules().iter().map(|_| Habits::default()).collect(),
            habits_ids: set.rules().iter().map(habits_id).collect(),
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
            active.adopt_habits(&earlier.learnt());
        }
        active.adopt_habits(&self.shared_habits.load());
        self.install(active, generation)
    }
}

/// One version of the rules, with their metric series bound so that a call looks up no label.
pub(crate) struct ActiveRules {
    set: RuleSet,
    pub(super) generation: GenerationId,
    /// `None` unless a rule has been edited. It changes with the history.
    pub(super) earlier: ArcSwapOption<EarlierRules>,
    series: Box<[OnceLock<Arc<Series>>]>,
    domains: HashMap<Box<[u8]>, Arc<Series>>,
    habits: Box<[Habits]>,
    habits_ids: Box<[HabitsId]>,
}

impl ActiveRules {
    pub(crate) fn set(&self) -> &RuleSet {
        &self.set
    }

    pub(crate) fn habits(&self, rule: &Rule) -> &Habits {
        &self.habits[rule.id]
    }

    /// Names the rule on every replica, and in every version of the rules.
    pub(crate) fn habits_id(&self, rule: &Rule) -> HabitsId {
        self.habits_ids[rule.id]
    }

    fn all_habits(&self) -> impl Iterator<Item = (HabitsId, &Habits)> {
        self.habits_ids.iter().copied().zip(&self.habits)
    }

    fn learnt(&self) -> SharedHabits {
        let all = self.all_habits().map(|(id, habits)| (id, habits.learnt()));
        all.filter(|(_, learnt)| *learnt != Learnt::default())
            .collect()
    }

    fn adopt_habits(&self, known: &SharedHabits) {
        for (id, habits) in self.all_habits() {
            if let Some(learnt) = known.get(&id) {
                habits.adopt(*learnt);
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

fn habits_id(rule: &Rule) -> HabitsId {
    HabitsId::of_rule(&rule.domain, &rule.path_text())
}
