//! The audit log: one line for each change to a running weir, at every log level but `off`.

use serde_json::Value;

use super::redact::redact;
use crate::runtime::Engine;

/// The log's filter lets this target through.
pub(super) const TARGET: &str = "weir::audit";

pub(crate) struct AuditLine<'a> {
    /// For programs to select by, such as `override_set`.
    pub action: &'static str,
    /// For people to read.
    pub message: &'static str,
    /// Secret values in this, `before` and `after` are logged in their short form.
    pub subject: Value,
    pub before: Value,
    pub after: Value,
    /// The peer of an admin request, or where new rules came from.
    pub caller: &'a str,
    pub reason: Option<&'a str>,
}

impl AuditLine<'_> {
    pub(crate) fn log(self, engine: &Engine) {
        let Self {
            action,
            message,
            mut subject,
            mut before,
            mut after,
            caller,
            reason,
        } = self;
        for json in [&mut subject, &mut before, &mut after] {
            redact(json);
        }
        let rules = engine.rules();
        let rules_digest = rules.as_ref().map(|rules| rules.set().digest());
        let subject = (!subject.is_null()).then(|| tracing::field::display(subject));
        tracing::info!(
            target: TARGET,
            audit = action,
            subject,
            %before,
            %after,
            caller,
            reason,
            rules_digest,
            "{message}"
        );
    }
}
