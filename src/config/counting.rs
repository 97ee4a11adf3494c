//! The flags that change how calls are counted and judged.

use std::time::Duration;

use clap::builder::{BoolishValueParser as Switch, PossibleValue};

use super::defaults::DefaultsSettings;
use crate::model::{FailurePolicy, KeyFormat};
use crate::runtime::{Atomicity, Behaviour};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Counting")]
pub(crate) struct CountingSettings {
    /// Who answers when the store cannot, unless a rule says otherwise
    #[arg(
        long,
        env = "WEIR_ON_STORE_FAILURE",
        value_name = "POLICY",
        default_value = "local",
        ignore_case = true
    )]
    pub on_store_failure: FailurePolicy,

    /// How many replicas share the store; while it is away, each admits this share of a limit under `local`
    #[arg(long, env = "WEIR_REPLICAS", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub replicas: u32,

    /// Let workers charge fixed windows ahead in blocks, and admit from those without a store call
    #[arg(long, env = "WEIR_PREFETCH", value_parser = Switch::new())]
    pub prefetch: bool,

    /// Start a fixed window of an hour or more from the count that envoyproxy/ratelimit has in the same store
    #[arg(long, env = "WEIR_CARRY_OVER", value_parser = Switch::new())]
    pub carry_over: bool,

    /// That service's CACHE_KEY_PREFIX
    #[arg(long, env = "WEIR_CARRY_OVER_PREFIX", value_name = "TEXT")]
    pub carry_over_prefix: Option<String>,

    /// The start of every key in the store
    #[arg(
        long,
        env = "WEIR_KEY_PREFIX",
        value_name = "TEXT",
        default_value = "weir"
    )]
    pub key_prefix: String,

    /// Put a digest of each descriptor value in keys, not the value
    #[arg(long, env = "WEIR_HASH_VALUES", value_parser = Switch::new())]
    pub hash_values: bool,

    /// A denied call is charged to none of its limits
    #[arg(long, env = "WEIR_ALL_OR_NOTHING", value_parser = Switch::new())]
    pub all_or_nothing: bool,

    /// A denied call is charged only to the fixed windows that denied it
    #[arg(long, env = "WEIR_STOP_INCREMENT_WHEN_OVER_LIMIT", value_parser = Switch::new())]
    pub stop_increment_when_over_limit: bool,

    /// Count and report as usual, but deny no call
    #[arg(long, env = "WEIR_SHADOW_MODE", value_parser = Switch::new())]
    pub shadow_mode: bool,

    /// Deny a call only when all of its descriptors are over their limits
    #[arg(long, env = "WEIR_QUOTA_MODE", value_parser = Switch::new())]
    pub quota_mode: bool,

    #[command(flatten)]
    pub defaults: DefaultsSettings,

    /// The share of a limit above which a hit counts as near it
    #[arg(long, env = "WEIR_NEAR_LIMIT_RATIO", value_name = "RATIO", default_value = "0.8", value_parser = ratio)]
    pub near_limit_ratio: f64,

    /// Log why a descriptor matched no rule, at most once a second
    #[arg(long, env = "WEIR_LOG_UNMATCHED", value_parser = Switch::new())]
    pub log_unmatched: bool,

    #[arg(skip)]
    pub detailed_override_metrics: bool,
}

impl CountingSettings {
    pub(crate) fn behaviour(&self, store_timeout: Duration) -> Result<Behaviour, String> {
        let mut keys = KeyFormat::new(&self.key_prefix, self.hash_values)?;
        keys.carry_over = self
            .carry_over
            .then(|| self.carry_over_prefix.clone().unwrap_or_default());
        Ok(Behaviour {
            keys,
            on_store_failure: self.on_store_failure,
            store_timeout,
            replicas: self.replicas,
            prefetch: self.prefetch,
            atomicity: match (self.all_or_nothing, self.stop_increment_when_over_limit) {
                (false, false) => Atomicity::Independent,
                (true, false) => Atomicity::AllOrNothing,
                (false, true) => Atomicity::OthersGiveBack,
                (true, true) => {
                    return Err(
                        "choose one of --all-or-nothing and --stop-increment-when-over-limit"
                            .into(),
                    );
                }
            },
            shadow_mode: self.shadow_mode,
            quota_mode: self.quota_mode,
            near_limit_ratio: self.near_limit_ratio,
            track_busiest: false,
            log_unmatched: self.log_unmatched,
            detailed_override_metrics: self.detailed_override_metrics,
        })
    }
}

impl clap::ValueEnum for FailurePolicy {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Local, Self::Allow, Self::Deny, Self::Error]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Local => PossibleValue::new("local").help("Count in this process's memory"),
            Self::Allow => PossibleValue::new("allow").help("Answer OK"),
            Self::Deny => PossibleValue::new("deny").help("Answer OVER_LIMIT"),
            Self::Error => PossibleValue::new("error").help("Fail the call with UNAVAILABLE"),
        })
    }
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|ratio| (0.0..=1.0).contains(ratio))
        .ok_or("expected a number from 0 to 1")
}
