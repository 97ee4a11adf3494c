//! A subject that weir has come across, as `/top` and `/counters` show it. Not all of its values may be known.

use serde::Serialize;
use utoipa::ToSchema;

use crate::http_api::subject::TextEntry;

#[derive(Default, Serialize, ToSchema)]
pub(super) struct SeenSubject {
    pub domain: String,
    pub entries: Vec<TextEntry>,
    /// Whether any value is a digest: under `--hash-values`, or because it is very long.
    pub values_hashed: bool,
    /// The keys whose value is the network that `ip_prefix` counts by. Present if there are any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub networks: Vec<String>,
    /// The keys whose value is a pattern with `share_threshold`. Present if there are any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub shared: Vec<String>,
    /// The rule that it reaches, named as in the metrics; null if there is none.
    pub rule: Option<String>,
}
