//! Everything that `weir serve` can be told. Each flag also reads `WEIR_<FLAG>` from the environment.

mod address;
mod counting;
mod listeners;

use std::num::NonZeroUsize;
use std::path::PathBuf;

pub(crate) use address::Address;
pub(crate) use counting::CountingSettings;
pub(crate) use listeners::ListenerSettings;

use crate::api::HealthNeeds;
use crate::api::admin::AdminSettings;
use crate::api::grpc::ReplySettings;
use crate::source::Select;
use crate::store::StoreSettings;
use crate::telemetry::logs::LogSettings;
use crate::telemetry::traces::TraceSettings;

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// A rule file, or a folder of them [default: a built-in example]
    #[arg(long, env = "WEIR_RULES", value_name = "PATH")]
    pub rules: Option<PathBuf>,

    #[arg(skip = Select::Standard)]
    pub select: Select,

    /// Threads that answer calls [default: half of the CPUs that the process may use, from 1 to 8]
    #[arg(long, env = "WEIR_WORKERS", value_name = "N")]
    pub workers: Option<NonZeroUsize>,

    #[command(flatten)]
    pub listeners: ListenerSettings,

    #[command(flatten)]
    pub store: StoreSettings,

    /// A store for one-second windows alone.
    #[arg(skip)]
    pub per_second_store: Option<StoreSettings>,

    #[command(flatten)]
    pub counting: CountingSettings,

    #[command(flatten)]
    pub replies: ReplySettings,

    #[command(flatten)]
    pub admin: AdminSettings,

    #[command(flatten)]
    pub logs: LogSettings,

    #[arg(skip = TraceSettings::from_env())]
    pub traces: TraceSettings,

    #[arg(skip)]
    pub health: HealthNeeds,
}

impl Settings {
    /// A sidecar shares its CPUs with Envoy, and each further worker splits the batches of a hot key.
    /// `available_parallelism` heeds a container's CPU quota.
    pub(crate) fn workers(&self) -> usize {
        let cpus = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.workers.map_or((cpus / 2).clamp(1, 8), NonZeroUsize::get)
    }
}
