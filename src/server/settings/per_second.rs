//! The store for one-second windows, if they have their own.

use crate::store::StoreSettings;
use crate::store::url::Secret;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct PerSecondSettings {
    /// A separate store for one-second windows; the other --store flags apply to it too
    #[arg(long, env = "WEIR_PER_SECOND_STORE", hide_env_values = true, value_name = "URL")]
    per_second_store: Option<Secret>,

    /// Set by `weir compat`, where this store has its own login and timeout.
    #[arg(skip)]
    pub store: Option<StoreSettings>,
}

impl PerSecondSettings {
    pub(crate) fn store(&self, main: &StoreSettings) -> Result<Option<StoreSettings>, String> {
        let Some(Secret(url)) = &self.per_second_store else { return Ok(self.store.clone()) };
        let url = url.parse().map_err(|error| format!("--per-second-store: {error}"))?;
        Ok(Some(StoreSettings { url, ..main.clone() }))
    }
}
