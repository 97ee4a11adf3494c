//! The Go service's environment variables, turned into ordinary settings.

use crate::settings::Settings;

/// Starts logging too, since what it has to say about the variables goes there.
pub(crate) fn settings() -> Result<Settings, String> {
    Err("not available".into())
}
