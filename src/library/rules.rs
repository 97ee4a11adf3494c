//! Rules over a store. Every limiter is made from some: a limit given in code is a set of one rule.

use std::fmt;
use std::sync::Arc;

use super::{Error, Limiter, Store};
use crate::model::Entry;
use crate::runtime::Worker;

/// The rules of a rule file, from [`Store::rules`]. They have all that [`Limit`](super::Limit) leaves out, such as
/// exceptions for some keys, several limits at once, calendar windows and failure policies.
///
/// They count in the same counters as a `weir serve` that has the same rules, store and key prefix.
///
/// ```
/// let rules = weir::Store::open("memory://")?.rules(
///     "
/// domain: shop
/// descriptors:
///   - key: api_key
///     rate_limit: { unit: hour, requests_per_unit: 10 }
///   - key: api_key
///     value: gold
///     rate_limit: { unit: hour, requests_per_unit: 1000 }
/// ",
/// )?;
/// let api = rules.limiter("shop", &[], "api_key")?.blocking();
/// assert!(api.check("gold", 50)?.is_allowed());
/// assert!(!api.check("alice", 50)?.is_allowed());
/// # Ok::<(), weir::Error>(())
/// ```
#[derive(Clone)]
pub struct Rules {
    pub(super) worker: Arc<Worker>,
    pub(super) store: Store,
}

impl Rules {
    /// A limiter for the descriptors that have the entries `leading`, and then `key` with the value that is checked.
    ///
    /// So `rules.limiter("shop", &[("path", "/login")], "user")?.check("alice", 1)` asks about
    /// `path=/login,user=alice`. A descriptor that reaches no rule is allowed. Making a limiter only copies the
    /// arguments, so one may be made for each request.
    ///
    /// # Errors
    ///
    /// If the rules have no such domain.
    pub fn limiter(
        &self,
        domain: &str,
        leading: &[(&str, &str)],
        key: &str,
    ) -> Result<Limiter, Error> {
        if self
            .worker
            .engine()
            .rules()
            .is_none_or(|rules| rules.set().domain(domain.as_bytes()).is_none())
        {
            return Err(Error::configuration(format!(
                "the rules have no domain {domain:?}"
            )));
        }
        let leading = leading
            .iter()
            .map(|(key, value)| Entry::new(key, value))
            .collect();
        Ok(Limiter::new(self.clone(), domain, leading, key))
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules").finish_non_exhaustive()
    }
}
