//! The table of weir's targets for speed and overload, and whether each is met.
//!
//! Every figure is a ratio between contenders that took turns in this run.

use std::fmt::{self, Display};

use crate::comparison::{Comparison, Turn, compare};
use crate::overload::{self, Placement};
use crate::service::{GO, Service, Store, TUNED_GO};
use crate::workload::{FLOOD, LONE, SPREAD, THREE, Workload};
use crate::{Options, speed};

#[derive(Clone, Copy)]
enum Target {
    AtLeast(f64),
    AtMost(f64),
}

use Target::{AtLeast, AtMost};

impl Target {
    fn is_met_by(self, figure: f64) -> bool {
        match self {
            AtLeast(least) => figure >= least,
            AtMost(most) => figure <= most,
        }
    }
}

impl Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            AtLeast(least) => write!(out, "{least} or more"),
            AtMost(most) => write!(out, "{most} or less"),
        }
    }
}

#[derive(Default)]
struct Table(Vec<String>);

impl Table {
    fn add(&mut self, what: &str, figure: f64, target: Target) {
        let verdict = if target.is_met_by(figure) {
            "Yes"
        } else {
            "No"
        };
        let decimals = if figure < 0.2 { 3 } else { 2 };
        let row = format!("| {what} | {figure:.decimals$} | {target} | {verdict} |");
        self.0.push(row);
    }

    fn print(&self) {
        println!("\n### Targets\n");
        println!("| Figure | Measured | Target | Met |");
        println!("| --- | ---: | --- | --- |");
        println!("{}", self.0.join("\n"));
    }
}

pub(crate) fn targets(options: &Options) {
    let mut table = Table::default();
    if options.go.is_some() {
        against_the_go_service(options, &mut table);
    } else {
        println!("\nLeaving out the targets against the Go service: give --go");
    }
    against_itself(options, &mut table);
    table.print();
}

pub(crate) fn overload_targets(options: &Options) {
    let mut table = Table::default();
    under_overload(options, &mut table);
    table.print();
}

fn against_the_go_service(options: &Options, table: &mut Table) {
    let measure = |title, workload: &Workload, others: &[&str]| -> Comparison {
        let mut services = Service::all_limiters(options, Store::redis, workload);
        services.retain(|service| service.name == "weir" || others.contains(&&*service.name));
        compare(options, title, workload, services)
    };
    let spread = measure("spread", &SPREAD, &[GO, TUNED_GO]);
    let three = measure("three", &THREE, &[GO]);
    let lone = measure("One call in flight", &LONE, &[GO]);
    table.add(
        "spread: rate, of the Go service's",
        spread.ratio("weir", GO, Turn::rate),
        AtLeast(5.0),
    );
    table.add(
        "three: rate, of the Go service's",
        three.ratio("weir", GO, Turn::rate),
        AtLeast(4.0),
    );
    table.add(
        "One call in flight: p50, of the Go service's",
        lone.ratio("weir", GO, Turn::median_latency),
        AtMost(0.8),
    );
    table.add(
        "spread: Redis CPU, of the tuned Go service's",
        spread.ratio("weir", TUNED_GO, Turn::store_cpu),
        AtMost(1.2),
    );
}

fn against_itself(options: &Options, table: &mut Table) {
    let weir = Service::weir(options, "weir", Store::redis(), &FLOOD.rules(None));
    let flood = compare(options, "flood", &FLOOD, vec![weir]);
    table.add(
        "flood: rate, of the floor's",
        flood.ratio("weir", "floor", Turn::rate),
        AtLeast(0.95),
    );

    let algorithms = speed::compare_algorithms(options);
    for (name, most) in [
        ("token_bucket", 1.6),
        ("sliding_counter", 1.6),
        ("billing_period", 2.0),
    ] {
        table.add(
            &format!("`{name}`: Redis CPU, of `fixed_window`'s"),
            algorithms.ratio(name, "fixed_window", Turn::store_cpu),
            AtMost(most),
        );
    }
    table.add(
        "`billing_period`: rate, of `fixed_window`'s",
        algorithms.ratio("billing_period", "fixed_window", Turn::rate),
        AtLeast(0.85),
    );

    let prefetch = speed::compare_prefetch(options);
    table.add(
        "Prefetch on spread: rate, of that on `memory://`",
        prefetch.ratio("prefetch", "memory://", Turn::rate),
        AtLeast(0.85),
    );
    table.add(
        "Prefetch on spread: Redis CPU, of that without",
        prefetch.ratio("prefetch", "exact", Turn::store_cpu),
        AtMost(0.15),
    );
}

fn under_overload(options: &Options, table: &mut Table) {
    for placement in [Placement::Shared, Placement::OwnCore] {
        let [below, above, far_above] = overload::measure(options, "spread", &SPREAD, placement);
        table.add(
            &format!("Offered 0.7 of its peak, {placement}: share dropped or late"),
            below.unanswered,
            AtMost(0.005),
        );
        table.add(
            &format!("Offered 1.5 times, {placement}: answered in time, of peak"),
            above.in_time,
            AtLeast(0.7),
        );
        table.add(
            &format!("Offered 3 times, {placement}: answered in time, of peak"),
            far_above.in_time,
            AtLeast(0.4),
        );
    }
}
