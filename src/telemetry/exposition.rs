//! Prometheus text, and weir's own metrics in it.

use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use crate::metrics::{CallCode, Counter, DropCause, HistogramSnapshot, Metrics, Series};
use crate::runtime::Engine;
use crate::store::NodeHealth;

pub(crate) const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;

pub(crate) type Labels<'a> = Vec<(&'a str, &'a str)>;

/// A page of metrics under construction. A family with no samples is left out.
#[derive(Default)]
pub(crate) struct MetricsPage {
    families: Vec<MetricFamily>,
}

impl MetricsPage {
    pub(crate) fn counter<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, u64)>,
    ) {
        self.add(name, help, MetricType::COUNTER, samples, |metric, value| {
            let mut counter = proto::Counter::default();
            counter.set_value(value as f64);
            metric.set_counter(counter);
        });
    }

    pub(crate) fn gauge<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, u64)>,
    ) {
        self.add(name, help, MetricType::GAUGE, samples, |metric, value| {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value as f64);
            metric.set_gauge(gauge);
        });
    }

    pub(crate) fn histogram(
        &mut self,
        name: &str,
        help: &str,
        labels: Labels<'_>,
        snapshot: HistogramSnapshot,
    ) {
        self.add(
            name,
            help,
            MetricType::HISTOGRAM,
            [(labels, snapshot)],
            |metric, snapshot| {
                let buckets = snapshot.buckets.iter().map(|&(bound, count)| {
                    let mut bucket = proto::Bucket::default();
                    bucket.set_upper_bound(bound);
                    bucket.set_cumulative_count(count);
                    bucket
                });
                let mut histogram = proto::Histogram::default();
                histogram.set_bucket(buckets.collect());
                histogram.set_sample_count(snapshot.count);
                histogram.set_sample_sum(snapshot.sum);
                metric.set_histogram(histogram);
            },
        );
    }

    pub(crate) fn into_text(self) -> String {
        // It fails only for a family with no name or no samples.
        prometheus::TextEncoder
            .encode_to_string(&self.families)
            .unwrap_or_default()
    }

    fn add<'a, T>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        samples: impl IntoIterator<Item = (Labels<'a>, T)>,
        set: impl Fn(&mut Metric, T),
    ) {
        let label = |(name, value): (&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let metrics = samples.into_iter().map(|(labels, value)| {
            let mut metric = Metric::from_label(labels.into_iter().map(label).collect());
            set(&mut metric, value);
            metric
        });
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics.collect());
        if !family.get_metric().is_empty() {
            self.families.push(family);
        }
    }
}

pub(crate) fn render(engine: &Engine, nodes: &[NodeHealth]) -> String {
    let metrics = engine.metrics();
    let mut page = MetricsPage::default();
    add_decisions(&mut page, metrics);
    let one = |value: u64| [(Labels::new(), value)];

    let calls = CallCode::ALL.map(|code| {
        (
            vec![("code", code.name())],
            metrics.total(|worker| worker.code(code)),
        )
    });
    page.counter("weir_calls_total", "Calls, by their overall result.", calls);
    let dropped =
        DropCause::ALL.map(|cause| (vec![("cause", cause.name())], metrics.dropped(cause).get()));
    page.counter(
        "weir_dropped_calls_total",
        "Calls that were failed to keep weir answering.",
        dropped,
    );
    let evicted = one(metrics.evicted_connections.get());
    page.counter(
        "weir_evicted_connections_total",
        "Connections closed for want of file descriptors.",
        evicted,
    );
    let durations = metrics.histogram(|worker| &worker.calls);
    page.histogram(
        "weir_call_duration_seconds",
        "Time taken to decide a call.",
        Labels::new(),
        durations,
    );
    let hits = metrics.total(|worker| &worker.cache_hits);
    page.counter(
        "weir_deny_cache_hits_total",
        "Descriptors denied without a store call.",
        one(hits),
    );

    let durations = metrics.histogram(|worker| &worker.store_calls);
    page.histogram(
        "weir_store_call_duration_seconds",
        "Time taken by a store call.",
        Labels::new(),
        durations,
    );
    let errors = metrics.total(|worker| &worker.store_errors);
    page.counter(
        "weir_store_errors_total",
        "Store calls that failed or were refused.",
        one(errors),
    );
    let up = nodes
        .iter()
        .map(|node| (vec![("node", node.address.as_str())], u64::from(node.up)));
    page.gauge(
        "weir_store_node_up",
        "0 while any worker finds a node down, or refusing to count.",
        up,
    );
    let refusing = nodes.iter().map(|node| {
        (
            vec![("node", node.address.as_str())],
            u64::from(node.refusing),
        )
    });
    page.gauge(
        "weir_store_node_refusing",
        "1 while a node answers but refuses to count.",
        refusing,
    );
    let write_back = [
        ("written", metrics.total(|worker| &worker.written_back)),
        ("dropped", metrics.total(|worker| &worker.debts_dropped)),
        ("in_doubt", metrics.total(|worker| &worker.debts_in_doubt)),
    ];
    let write_back = write_back.map(|(outcome, costs)| (vec![("outcome", outcome)], costs));
    page.counter(
        "weir_write_back_total",
        "Costs owed to the store for calls that were already answered.",
        write_back,
    );
    let owed = one(metrics.total(|worker| &worker.keys_in_debt));
    page.gauge(
        "weir_write_back_keys",
        "Keys with costs that the store has yet to take.",
        owed,
    );
    let keys = one(engine
        .tables()
        .iter()
        .map(|table| table.keys() as u64)
        .sum());
    page.gauge("weir_memory_keys", "Counters held in this process.", keys);
    let evictions = one(engine.tables().iter().map(|table| table.evictions()).sum());
    page.counter(
        "weir_memory_evictions_total",
        "Live counters dropped to stay within --max-keys.",
        evictions,
    );

    page.gauge(
        "weir_quota_streams",
        "Open RLQS streams.",
        one(metrics.quota_streams.get()),
    );
    page.gauge(
        "weir_quota_buckets",
        "RLQS buckets that are kept, over all streams.",
        one(metrics.quota_buckets.get()),
    );
    let warnings = one(metrics.quota_warnings.get());
    page.counter(
        "weir_quota_warnings_total",
        "Reports of a bucket that is not limited as its rule reads.",
        warnings,
    );

    let reloads = [("ok", &metrics.reloads), ("error", &metrics.failed_reloads)];
    let reloads = reloads.map(|(result, count)| (vec![("result", result)], count.get()));
    page.counter(
        "weir_rule_reloads_total",
        "Attempts to load rules, the first included.",
        reloads,
    );
    let stale = metrics
        .last_reload()
        .is_some_and(|reload| reload.error.is_some());
    page.gauge(
        "weir_rules_stale",
        "1 while the newest rules are refused and older ones apply.",
        one(stale.into()),
    );
    let unknown = one(metrics.unknown_methods.get());
    page.counter(
        "weir_unknown_method_calls_total",
        "gRPC calls to a method that weir does not have.",
        unknown,
    );
    let refused = one(metrics.refused_handshakes.get());
    page.counter(
        "weir_tls_handshake_failures_total",
        "Refused TLS handshakes on the gRPC listener.",
        refused,
    );
    let build = [(vec![("version", env!("CARGO_PKG_VERSION"))], 1)];
    page.gauge(
        "weir_build_info",
        "Always 1; the label is the version that runs.",
        build,
    );
    let rules = engine.rules().map_or(0, |rules| rules.set().rules().len());
    page.gauge("weir_rules", "Rules in force.", one(rules as u64));
    page.into_text()
}

fn add_decisions(page: &mut MetricsPage, metrics: &Metrics) {
    let all = metrics.series().snapshot();
    let (domains, rules): (Vec<_>, Vec<_>) = all.iter().partition(|series| series.rule.is_empty());
    fn labels(series: &Series) -> Labels<'_> {
        vec![("domain", &series.domain), ("rule", &series.rule)]
    }
    let each_rule = |counter: fn(&Series) -> &Counter| {
        rules
            .iter()
            .map(move |each| (labels(each), counter(each).get()))
    };

    let decisions = rules.iter().flat_map(|series| {
        [
            ("allowed", &series.allowed),
            ("denied", &series.denied),
            ("shadow", &series.shadow),
        ]
        .map(|(outcome, count)| {
            (
                [labels(series), vec![("outcome", outcome)]].concat(),
                count.get(),
            )
        })
    });
    page.counter(
        "weir_decisions_total",
        "Descriptors charged, by rule and outcome.",
        decisions,
    );
    let near = each_rule(|series| &series.near_limit);
    page.counter(
        "weir_near_limit_total",
        "Descriptors allowed above --near-limit-ratio of their limit.",
        near,
    );
    let by_policy = each_rule(|series| &series.by_policy);
    page.counter(
        "weir_policy_decisions_total",
        "Descriptors answered by the failure policy.",
        by_policy,
    );
    // Few rules have holds or lockouts, so only theirs get these series.
    let settles = rules
        .iter()
        .filter(|series| series.settles.iter().any(|count| count.get() > 0))
        .flat_map(|series| {
            let each = ["unknown", "found"].into_iter().zip(&series.settles);
            each.map(|(hold, count)| ([labels(series), vec![("hold", hold)]].concat(), count.get()))
        });
    page.counter(
        "weir_settles_total",
        "Settles, by whether they found their hold.",
        settles,
    );
    let lockouts = each_rule(|series| &series.lockouts).filter(|&(_, count)| count > 0);
    page.counter("weir_lockouts_total", "Lockouts started.", lockouts);
    let unmatched = domains.iter().map(|series| {
        (
            vec![("domain", series.domain.as_str())],
            series.unmatched.get() + series.unknown_domain.get(),
        )
    });
    page.counter(
        "weir_unmatched_total",
        "Descriptors that reached no rule.",
        unmatched,
    );
    let folded = [(Labels::new(), metrics.series().folded.get())];
    page.counter(
        "weir_series_folded_total",
        "Descriptors counted without their values, for want of room.",
        folded,
    );
}
