//! Everything that `weir serve` can be told. Each flag also reads `WEIR_<FLAG>` from the environment.

mod counting;
mod defaults;
pub(crate) mod flags;
mod listeners;
mod store;

use std::num::NonZeroUsize;
use std::path::PathBuf;

pub(crate) use counting::CountingSettings;
pub(crate) use defaults::DefaultsSettings;
pub(crate) use listeners::ListenerSettings;
use store::StoreFlags;

use crate::admin::AdminSettings;
use crate::go_compat::stats::StatsSettings;
use crate::rls::ReplySettings;
use crate::rule_source::{Select, XdsSettings};
use crate::telemetry::logs::LogSettings;
use crate::telemetry::traces::TraceSettings;

#[derive(clap::Parser)]
pub(crate) struct Settings {
    /// A rule file, or a folder of them [default: a built-in example]
    #[arg(long, env = "WEIR_RULES", value_name = "PATH")]
    pub rules: Option<PathBuf>,

    #[arg(skip = Select::Standard)]
    pub select: Select,

    /// Threads that answer calls [default: one for each CPU that the process may use, up to 8]
    #[arg(long, env = "WEIR_WORKERS", value_name = "N")]
    pub workers: Option<NonZeroUsize>,

    /// Fail health checks while the store is unreachable; unfit for a liveness probe
    #[arg(long, env = "WEIR_HEALTH_NEEDS_STORE", value_parser = clap::builder::BoolishValueParser::new())]
    pub health_needs_store: bool,

    #[arg(skip)]
    pub unnamed_health_ignores_store: bool,

    #[arg(skip = true)]
    pub health_needs_rules: bool,

    /// Whether the listeners stay shut until an xDS server has sent good rules.
    #[arg(skip)]
    pub wait_for_rules: bool,

    #[command(flatten)]
    pub listeners: ListenerSettings,

    #[command(flatten)]
    pub stores: StoreFlags,

    #[command(flatten)]
    pub counting: CountingSettings,

    #[command(flatten)]
    pub replies: ReplySettings,

    #[command(flatten)]
    pub admin: AdminSettings,

    #[command(flatten)]
    pub xds: XdsSettings,

    #[command(flatten)]
    pub stats: StatsSettings,

    #[command(flatten)]
    pub logs: LogSettings,

    #[arg(skip = TraceSettings::from_env())]
    pub traces: TraceSettings,
}

impl Settings {
    /// `available_parallelism` heeds a container's CPU quota. The cap is for a pod with no quota on a large node,
    /// since each worker has store connections of its own and splits the batches of a hot key.
    pub(crate) fn workers(&self) -> usize {
        let cpus = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.workers.map_or(cpus.min(8), NonZeroUsize::get)
    }
}
