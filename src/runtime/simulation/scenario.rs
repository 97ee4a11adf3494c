//! What a seed stands for: a fleet, its rules and flags, its traffic, and what goes wrong.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::proxies::Fleet;
use crate::decide::Behaviour;
use crate::model::{
    Algorithm, Align, Anchor, Descriptor, Entry, FailurePolicy, GoKeys, HoldId, Intent, KeyFormat,
    RateLimit, Request, RequestedLimit, SentAnchor, Unit, Window,
};
use crate::overrides::{Effect, LimitRef, TopUp, UndatedPeriod};
use crate::store::contract::START;

/// A time since the start of a run, or a duration.
pub(super) type Micros = u64;

pub(super) const MS: Micros = 1000;
/// First calls arrive for this long.
pub(super) const LENGTH: Micros = 4000 * MS;

/// The anchor of the rules' billing periods, which so renew in the middle of a run.
pub(super) const RENEWAL: Anchor = anchor_at(2);
/// When every fault and second call is over, and a counter's predecessors are due again.
pub(super) const LAST_READ: Micros = 15_000 * MS;

/// The keys of the rules, each with the number of its values.
const KEYS: [(&str, usize); 10] = [
    ("plain", 2),
    ("team", 1),
    ("user", 3),
    ("list", 2),
    ("mode", 2),
    ("large", 2),
    ("tokens", 2),
    ("flight", 1),
    ("login", 2),
    ("guarded", 1),
];

#[derive(Clone, Debug)]
pub(super) struct Scenario {
    pub seed: u64,
    pub replicas: usize,
    pub workers: usize,
    pub behaviour: Behaviour,
    /// The rules at the start, and after a reload.
    pub rules: [String; 2],
    pub reloads: bool,
    /// Whether the reload also changes how the team's weekly limit counts.
    pub edits_team: bool,
    pub overrides: bool,
    /// Whether entries and overrides bring other anchors than the rules'.
    pub moves_anchors: bool,
    /// The shares of calls that are refunded, that are resets, and whose caller hangs up.
    pub refunds: f64,
    pub resets: f64,
    pub hang_ups: f64,
    /// The share of runs of requests that are holds.
    pub holds: f64,
    pub faults: Faults,
    /// When the first replica is told to stop, and when the last one dies.
    pub shutdown: Option<Micros>,
    pub crash: Option<Micros>,
    pub fleet: Fleet,
    pub loss: Option<Loss>,
    /// What the store says of itself.
    pub may_evict: bool,
}

/// The store loses data.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loss {
    pub at: Micros,
    pub kind: LossKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LossKind {
    /// This many nodes restart empty.
    Empty { nodes: usize },
    /// One node fails over to a copy that is this far behind.
    Lag(Micros),
    /// About half of the long counters are dropped.
    Eviction,
}

/// What the Go service has counted under each of its keys. It goes on during the run.
pub(super) fn go_count(at: Micros) -> u64 {
    1 + at.min(LENGTH) / (1500 * MS)
}

/// How the store and the network behave.
#[derive(Clone, Debug)]
pub(super) struct Faults {
    /// One way, between a worker and the store.
    pub delay: Range<Micros>,
    /// The share of store calls that are refused, lost, or answered after the store timeout.
    pub share: f64,
    /// All store calls are refused.
    pub outage: Range<Micros>,
    /// The same for the first replica alone.
    pub partition: Range<Micros>,
    /// The store takes no calls, and then runs those that were sent before its breaker opened.
    pub freeze: Range<Micros>,
}

impl Faults {
    pub(super) fn is_none(&self) -> bool {
        let spells = [&self.outage, &self.partition, &self.freeze];
        self.share == 0.0 && spells.iter().all(|spell| spell.is_empty())
    }
}

/// What a client does, beyond its first call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flow {
    /// Nothing more, or a refund.
    Plain,
    /// The first call is a check at a cost of 0. If it passes, the real cost follows.
    CheckThenBill,
    /// The first call holds, and a settle follows.
    Hold,
    /// One of the calls that a proxy's report over RLQS makes.
    Report,
    /// A call that follows another.
    Second,
}

/// An operator sets or removes the override of one subject.
pub(super) struct Edit {
    pub subject: Entry,
    pub effect: Option<Effect>,
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Scenario {
    pub(super) fn of(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let replicas = rng.u32(1..=3);
        let mut keys = KeyFormat::default();
        keys.carry_over = (rng.u8(..5) == 0).then(|| GoKeys::new(String::new()));
        let others = [
            FailurePolicy::Allow,
            FailurePolicy::Deny,
            FailurePolicy::Error,
        ];
        let behaviour = Behaviour {
            keys,
            replicas,
            prefetch: rng.u8(..3) == 0,
            all_or_nothing: rng.u8(..3) > 0,
            caches_recorded_denials: rng.u8(..4) == 0,
            on_store_failure: if rng.u8(..4) == 0 {
                pick(rng, &others)
            } else {
                FailurePolicy::Local
            },
            store_timeout: Duration::from_millis(pick(rng, &[100, 150])),
            shadow_mode: rng.u8(..20) == 0,
            quota_mode: rng.u8(..20) == 0,
            ..Behaviour::default()
        };
        let shapes = rng.u64(..);
        let mut spell = |lengths: &[Micros]| {
            let start = rng.u64(..LENGTH);
            start..start + pick(rng, lengths) * MS
        };
        let outage = spell(&[0, 0, 0, 50, 1500, 3000]);
        let partition = spell(&[0, 0, 0, 0, 2500]);
        let freeze = spell(&[0, 0, 0, 120, 1500]);
        let delay = pick(rng, &[50, 50, 50, 4 * MS])..pick(rng, &[5, 5, 10, 45]) * MS;
        let share = pick(rng, &[0.0, 0.0, 0.0, 0.05, 0.3]);
        // These have a generator of their own, so that they vary apart from the rest.
        let loss_rng = &mut Rng::with_seed(seed ^ 0x1055);
        let kinds = [
            LossKind::Empty { nodes: 1 },
            LossKind::Empty { nodes: 2 },
            LossKind::Lag(loss_rng.u64(200 * MS..2500 * MS)),
            LossKind::Eviction,
        ];
        let loss = (loss_rng.u8(..5) < 2).then(|| Loss {
            at: loss_rng.u64(LENGTH / 4..2 * LENGTH),
            kind: pick(loss_rng, &kinds),
        });
        let edits_team = loss_rng.u8(..3) == 0;
        let mut meters = [
            "algorithm: fixed_window",
            "align: first_hit",
            "align: calendar, timezone: Asia/Tokyo",
            "algorithm: sliding_counter",
            "algorithm: sliding_log",
            "algorithm: token_bucket",
        ];
        loss_rng.shuffle(&mut meters);
        let version = |number: usize| {
            let team = edits_team.then_some(meters[number]);
            rules(&mut Rng::with_seed(shapes), 2 * number as u32, team) + &Fleet::rules(seed)
        };
        let evicts = loss.is_some_and(|loss| loss.kind == LossKind::Eviction);
        Self {
            loss,
            may_evict: evicts || loss_rng.u8(..4) == 0,
            seed,
            replicas: replicas as usize,
            workers: rng.usize(1..=2),
            behaviour,
            rules: [0, 1].map(version),
            reloads: rng.u8(..3) == 0 || edits_team,
            edits_team,
            overrides: rng.u8(..3) == 0,
            moves_anchors: seed.is_multiple_of(2),
            refunds: pick(rng, &[0.0, 0.0, 0.0, 0.3, 1.0]),
            resets: pick(rng, &[0.0, 0.0, 0.06]),
            hang_ups: pick(rng, &[0.0, 0.1, 0.5]),
            holds: pick(rng, &[0.0, 0.3, 0.7]),
            faults: Faults {
                delay,
                share,
                outage,
                partition,
                freeze,
            },
            shutdown: (rng.u8(..3) == 0).then(|| rng.u64(..LENGTH)),
            crash: (rng.u8(..10) == 0).then(|| rng.u64(..LENGTH)),
            fleet: Fleet::of(seed),
        }
    }

    /// Runs of equal requests: from lone calls to floods, and often across the end of a second.
    pub(super) fn traffic(&self, rng: &mut Rng) -> Vec<(Micros, Request, Flow)> {
        let mut calls = Vec::new();
        for _ in 0..rng.usize(5..22) {
            let (request, flow) = self.request(rng);
            let mut at = match rng.bool() {
                true => rng.u64(..LENGTH),
                false => rng.u64(1..4) * 1000 * MS - rng.u64(..20 * MS),
            };
            let gap = pick(rng, &[1, MS, 5 * MS, 40 * MS, 400 * MS]);
            let count = pick(rng, &[1, 1, 4, 12, 30]);
            // The last few come once the second calls of the others are in.
            for number in 0..count + rng.usize(..3) {
                at += if number == count {
                    400 * MS
                } else {
                    rng.u64(..gap)
                };
                let mut request = request.clone();
                if flow == Flow::Hold {
                    let id = HoldId(calls.len() as u64 + 1);
                    for descriptor in &mut request.descriptors {
                        descriptor.intent = Intent::Hold(id);
                    }
                }
                calls.extend((at < LENGTH).then_some((at, request, flow)));
            }
        }
        calls
    }

    /// The subject whose limit an edit changes.
    pub(super) fn team() -> Entry {
        Entry::new("team", "0")
    }

    /// Reads of the team's count, long enough after the last call for an edit to have been carried.
    pub(super) fn last_reads(&self) -> Vec<(Micros, Request, Flow)> {
        let mut descriptor = Descriptor::from_envoy(vec![Self::team()], Some(1));
        descriptor.intent = Intent::DryRun;
        let request = Request {
            domain: "test".into(),
            descriptors: vec![descriptor],
        };
        let read = (LAST_READ, request, Flow::Second);
        self.edits_team.then_some(read).into_iter().collect()
    }

    fn request(&self, rng: &mut Rng) -> (Request, Flow) {
        let flow = match rng.u8(..20) {
            _ if rng.f64() < self.holds => Flow::Hold,
            0..3 => Flow::CheckThenBill,
            _ => Flow::Plain,
        };
        let count = pick(rng, &[1, 1, 2, 2, 3]);
        let mut descriptors: Vec<Descriptor> = Vec::new();
        for _ in 0..count {
            let descriptor = self.descriptor(rng, flow);
            // One id is held once on a limit, as Envoy does.
            let is_repeated = descriptors
                .iter()
                .any(|other| other.entries == descriptor.entries);
            if flow != Flow::Hold || !is_repeated {
                descriptors.push(descriptor);
            }
        }
        (
            Request {
                domain: "test".into(),
                descriptors,
            },
            flow,
        )
    }

    fn descriptor(&self, rng: &mut Rng, flow: Flow) -> Descriptor {
        let keys = if flow == Flow::Hold && rng.u8(..4) > 0 {
            &KEYS[6..]
        } else {
            &KEYS
        };
        let cost = match flow {
            Flow::CheckThenBill => 0,
            _ => pick(rng, &[1, 1, 1, 1, 1, 1, 0, 2, 3, 20]),
        };
        let mut descriptor = Descriptor::from_envoy(vec![subject(rng, keys)], Some(cost));
        descriptor.from_envoy = rng.u8(..8) > 0;
        if flow == Flow::Plain && rng.f64() < self.resets {
            descriptor.intent = Intent::Reset;
        } else if flow == Flow::Plain && rng.u8(..30) == 0 {
            descriptor.intent = Intent::DryRun;
        }
        if self.moves_anchors && rng.clone().bool() {
            descriptor.anchor = SentAnchor::Given(anchor_at(pick(&mut rng.clone(), &[1, 3, 3600])));
        }
        if rng.u8(..10) == 0 {
            descriptor.limit = Some(RequestedLimit {
                requests_per_unit: 6,
                window: window(rng),
            });
        }
        descriptor
    }

    /// Each is for a subject of a recent request, so that it meets open holds.
    pub(super) fn edits(
        &self,
        rng: &mut Rng,
        traffic: &[(Micros, Request, Flow)],
    ) -> Vec<(Micros, Edit)> {
        let mut edits = Vec::new();
        for _ in 0..if self.overrides && !traffic.is_empty() {
            6
        } else {
            0
        } {
            let (at, request, _) = &traffic[rng.usize(..traffic.len())];
            let subject = request.descriptors[0].entries[0].clone();
            let effect = match rng.u8(..5) {
                0 | 1 => Effect::Block {
                    meter: RateLimit::new(Algorithm::FixedWindow, 0, window(rng)).meter,
                    everywhere: false,
                },
                2 => Effect::Replace(RateLimit::new(pick(rng, &Algorithm::ALL), 9, window(rng))),
                3 => Effect::Scale(pick(rng, &[0.0, 2.0])),
                _ if self.moves_anchors && rng.clone().bool() => Effect::Anchor,
                _ if rng.clone().u8(..3) > 0 => early_top_up(),
                _ => Effect::Shadow,
            };
            let start = at + rng.u64(..50 * MS);
            edits.push((
                start,
                Edit {
                    subject: subject.clone(),
                    effect: Some(effect),
                },
            ));
            edits.push((
                start + rng.u64(..1500 * MS),
                Edit {
                    subject,
                    effect: None,
                },
            ));
        }
        edits
    }
}

/// It ends with the billing period in which the run starts, by each call's own anchor.
fn early_top_up() -> Effect {
    let target = LimitRef {
        name: String::new(),
        window_seconds: None,
    };
    Effect::Add(Box::new(TopUp {
        target,
        amount: 4,
        reference: "welcome".into(),
        undated: Some(UndatedPeriod {
            holds: START,
            ends_by: START + Unit::Week.seconds() * 1000,
        }),
    }))
}

/// An anchor this many seconds into a run.
pub(super) const fn anchor_at(seconds: u32) -> Anchor {
    Anchor::WallClock((START / 1000) as u32 + seconds)
}

fn subject(rng: &mut Rng, keys: &[(&str, usize)]) -> Entry {
    let (key, values) = pick(rng, keys);
    Entry::new(key, rng.usize(..values).to_string())
}

/// A run crosses several windows of a second, and none of a week.
fn window(rng: &mut Rng) -> Window {
    Window::new(pick(rng, &[Unit::Second, Unit::Week]), 1, Align::Epoch).unwrap()
}

const SHADOW_LIMIT: &str =
    "{ unit: year, requests_per_unit: 3, shadow_mode: true, notify_at: [1] }";

/// What a limit of the rules may be.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// A fixed window with nothing spelled out.
    Usual,
    Any,
    Lockout,
}

/// `more` raises the limits, and lowers `max_hold`. `team` is how a weekly limit of teams counts.
fn rules(rng: &mut Rng, more: u32, team: Option<&str>) -> String {
    let max_hold = if more > 0 {
        "1s"
    } else {
        pick(&mut rng.clone(), &["2s", "10m"])
    };
    let mut limit = |count: u32, units: &[&str], shape: Shape| {
        let mut algorithm = match shape {
            Shape::Usual => Algorithm::FixedWindow,
            Shape::Any | Shape::Lockout => pick(rng, &Algorithm::ALL),
        };
        let unit = pick(rng, units);
        if shape != Shape::Usual && unit == "week" && rng.clone().u8(..4) == 0 {
            algorithm = Algorithm::BillingPeriod;
        }
        let mut fields = format!("unit: {unit}, algorithm: {}", algorithm.name());
        if algorithm == Algorithm::BillingPeriod {
            fields += &format!(", anchor: {RENEWAL}");
        }
        fields += match shape {
            Shape::Usual => "",
            Shape::Any => pick(
                rng,
                &["", "", "", ", overdraft: charge", ", overdraft: refuse"],
            ),
            Shape::Lockout => pick(
                rng,
                &[
                    ", lockout: [1s, 1h]",
                    ", lockout: [1s, 2s], clear_on_success: true",
                ],
            ),
        };
        if algorithm == Algorithm::FixedWindow && rng.u8(..3) == 0 {
            fields += ", align: first_hit";
        }
        if algorithm.has_periods() {
            fields += ", notify_at: [0.1, 0.8, 1]";
        }
        match algorithm {
            Algorithm::TokenBucket => {
                format!(
                    "{{ {fields}, requests_per_unit: {count}, burst: {} }}",
                    count + more
                )
            }
            _ => format!("{{ {fields}, requests_per_unit: {} }}", count + more),
        }
    };
    let either = &["second", "week"];
    let second = &["second"];
    let week = &["week"];
    let slots = format!("{{ concurrent: {}, max_hold: {max_hold} }}", 3 + more);
    let rules = [
        ("plain", vec![limit(5, either, Shape::Usual)]),
        ("team", vec![limit(25, either, Shape::Any)]),
        ("user", vec![limit(4, either, Shape::Any)]),
        (
            "list",
            vec![
                limit(4, second, Shape::Any),
                limit(12, week, Shape::Any),
                SHADOW_LIMIT.into(),
            ],
        ),
        (
            "mode, value: '0', shadow_mode: true",
            vec![limit(3, either, Shape::Lockout)],
        ),
        (
            "mode, value: '1', quota_mode: true",
            vec![limit(3, either, Shape::Any)],
        ),
        (
            "large",
            vec![
                limit(700, second, Shape::Usual),
                limit(300, week, Shape::Usual),
            ],
        ),
        ("large, value: '0'", vec![limit(400, either, Shape::Usual)]),
        ("tokens", vec![limit(80, either, Shape::Any)]),
        ("flight", vec![slots, limit(60, either, Shape::Any)]),
        ("login", vec![limit(3, either, Shape::Lockout)]),
        (
            "guarded",
            vec![limit(5, week, Shape::Lockout), limit(3, second, Shape::Any)],
        ),
    ];
    let mut text = String::from("domain: test\ndescriptors:\n");
    for (key, mut limits) in rules {
        if let Some(meter) = team.filter(|_| key == "team") {
            limits = vec![format!("{{ unit: week, requests_per_unit: 60, {meter} }}")];
        }
        text += &match &limits[..] {
            [limit] => format!("- {{ key: {key}, rate_limit: {limit} }}\n"),
            limits => format!("- {{ key: {key}, rate_limits: [{}] }}\n", limits.join(", ")),
        };
    }
    text
}
