//! The benchmark: `cargo bench`, or `cargo bench -- --help` for its options. It needs Linux and
//! `redis-server`.
//!
//! The load generator, the service and its store share one machine, so absolute figures move
//! between runs. Contenders therefore take turns, and every ratio is between runs of the same
//! round.

#[allow(dead_code)]
#[path = "../../tests/integration/support/quota.rs"]
mod quota;
#[path = "../../tests/servers/mod.rs"]
mod servers;
#[allow(dead_code)]
#[path = "../../tests/integration/support/wire.rs"]
mod wire;

mod chart;
mod comparison;
mod envoy;
mod floor;
mod footprint;
mod grpc;
mod http;
mod instructions;
mod operators;
mod overload;
mod quotas;
mod replay;
mod restore;
mod service;
mod speed;
mod targets;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

/// The floor server runs from this binary, and must allocate as weir does.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures weir on real servers, which it starts on loopback, and prints Markdown tables.
#[derive(Clone, Parser)]
#[command(name = "cargo bench --")]
struct Options {
    /// What to measure [default: all but soak]
    sections: Vec<Section>,
    /// Turns that each contender takes; the tables give medians
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Length of one turn
    #[arg(long, default_value = "2", value_parser = seconds)]
    seconds: Duration,
    /// Distinct keys for key-bytes (a tenth of them on Redis) and soak (ten times as many)
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1000..))]
    keys: u64,
    /// How long soak keeps Redis frozen
    #[arg(long, default_value = "60", value_parser = seconds, value_name = "SECONDS")]
    freeze: Duration,
    /// The weir binary to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_weir"), value_name = "PATH")]
    weir: PathBuf,
    /// More arguments for `weir serve`, such as "--workers 2"
    #[arg(
        long,
        default_value = "",
        allow_hyphen_values = true,
        value_name = "FLAGS"
    )]
    weir_flags: String,
    /// A second weir binary, as a contender in workloads, memory and latency
    #[arg(long, value_name = "PATH")]
    other_weir: Option<PathBuf>,
    /// More arguments for the second weir; alone, it compares two settings of one binary
    #[arg(long, allow_hyphen_values = true, value_name = "FLAGS")]
    other_weir_flags: Option<String>,
    /// A binary of envoyproxy/ratelimit, measured with its defaults and tuned
    #[arg(long, value_name = "PATH")]
    go: Option<PathBuf>,
    /// A binary of limitador-server
    #[arg(long, value_name = "PATH")]
    limitador: Option<PathBuf>,
    /// Write the workloads section as an SVG chart
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
    /// Be the floor server on this port
    #[arg(long, hide = true)]
    floor: Option<u16>,
    /// Have the floor deny every call
    #[arg(long, hide = true)]
    floor_denies: bool,
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    /// Each of weir's targets for speed, and whether it is met; give --go for all of them
    Targets,
    /// The same for its targets under overload
    OverloadTargets,
    /// Instructions for each call, counted by valgrind
    Instructions,
    /// spread, three, hot and flood on one Redis
    Workloads,
    /// spread on the memory store
    Memory,
    /// One call in flight
    Latency,
    /// CPU with no calls
    Idle,
    /// --prefetch with one call in flight, and on MongoDB
    Prefetch,
    /// Each algorithm on spread
    Algorithms,
    /// 100,000 exact rules, 1,000 ranges and 1,000 patterns
    Rules,
    /// 100,000 overrides of each kind, or as many as --keys if that is fewer
    Overrides,
    /// Tracking the busiest subjects for /top, among --keys
    Top,
    /// Bytes per key in Redis and in the memory store
    KeyBytes,
    /// One worker against two, and one Redis against three masters
    Scale,
    /// POST /check over HTTP/1.1
    Http,
    /// Holds and their settles, for a concurrent limit and for a budget
    Holds,
    /// Requests through a real Envoy: no filter, each limiter, and weir with --prefetch
    Envoy,
    /// The requests of spent keys that get through an Envoy with no CPU to spare
    SaturatedEnvoy,
    /// Each store on spread and hot
    Stores,
    /// 0.7, 1.5 and 3 times the peak rate, with calls reset after 20 ms
    Overload,
    /// `weir replay` on a log of as many lines as --keys
    Replay,
    /// Putting back 100,000 overrides and 200,000 counters after FLUSHALL, while calls arrive
    Restore,
    /// `weir export` and `weir import` of as many counters as --keys
    Backup,
    /// GET /periods as CSV, for as many subjects as --keys
    Periods,
    /// Through Envoy, RLQS against a call for each request
    EnvoyQuotas,
    /// 100,000 RLQS buckets from 100 streams; a round is a report
    Quotas,
    /// Memory over time with Redis frozen, and with ever new keys
    Soak,
}

fn seconds(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn main() {
    // Only `cargo bench` passes this. `cargo test --all-targets` runs the binary too, and must not
    // measure.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let mut options = Options::parse();
    if let Some(port) = options.floor {
        return floor::serve(port, options.floor_denies);
    }
    if options.sections.is_empty() {
        options.sections.extend(
            Section::value_variants()
                .iter()
                .filter(|&&section| section != Section::Soak),
        );
    }
    if options.chart.is_some() && !options.sections.contains(&Section::Workloads) {
        options.sections.push(Section::Workloads);
    }
    describe_machine(&options);
    for section in &options.sections {
        let run = match section {
            Section::Targets => targets::targets,
            Section::OverloadTargets => targets::overload_targets,
            Section::Instructions => instructions::instructions,
            Section::Workloads => speed::workloads,
            Section::Memory => speed::memory,
            Section::Latency => speed::latency,
            Section::Idle => footprint::idle,
            Section::Prefetch => speed::prefetch,
            Section::Algorithms => speed::algorithms,
            Section::Rules => speed::rules,
            Section::Overrides => operators::overrides,
            Section::Top => operators::top,
            Section::KeyBytes => footprint::key_bytes,
            Section::Scale => speed::scale,
            Section::Http => speed::http,
            Section::Holds => speed::holds,
            Section::Envoy => envoy::envoy,
            Section::SaturatedEnvoy => envoy::saturated,
            Section::Stores => speed::stores,
            Section::Overload => overload::overload,
            Section::Replay => replay::replay,
            Section::Restore => restore::restore,
            Section::Backup => restore::backup,
            Section::Periods => restore::periods,
            Section::EnvoyQuotas => envoy::envoy_quotas,
            Section::Quotas => quotas::quotas,
            Section::Soak => footprint::soak,
        };
        run(&options);
    }
}

fn describe_machine(options: &Options) {
    let processors = std::fs::read_to_string("/proc/cpuinfo").expect("the benchmark needs Linux");
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    println!(
        "{} cores ({}), Redis {}. Medians of {} rounds of {:?}.",
        std::thread::available_parallelism().unwrap(),
        model.map_or("unknown model", |(_, model)| model),
        servers::Redis::start().info("redis_version"),
        options.rounds,
        options.seconds,
    );
    if cfg!(debug_assertions) {
        println!("This is a debug build, so its figures mean nothing.");
    }
}
