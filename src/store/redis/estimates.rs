//! The estimate of a hold whose id is not repeated, by two plain commands that cost Redis a quarter of a script's.
//! `algorithm/estimates.lua` has the format, and takes every call that these leave untouched.

use std::sync::OnceLock;

use redis::Value;
use tokio::time::Instant;

use super::connection::pack;
use super::router::Router;
use crate::algorithm::script::words;
use crate::model::{Action, Key, Operation, Verdict};
use crate::store::{StoreError, foreign_value};

#[derive(Default)]
pub(super) struct LoneEstimates {
    /// Redis before 6.2, some proxies and an ACL without it refuse GETDEL. The first that is sent shows.
    has_getdel: OnceLock<bool>,
}

impl LoneEstimates {
    /// `None` if nothing was done, and the script must.
    pub(super) async fn apply(
        &self,
        router: &Router,
        key: &Key,
        operation: &Operation,
        deadline: Instant,
    ) -> Result<Option<Verdict>, StoreError> {
        let verdict = |[used, receipt]: [u64; 2]| Verdict {
            admitted: true,
            used,
            receipt,
            ..Verdict::default()
        };
        match operation.action {
            Action::Hold(receipt) => {
                let value = [operation.cost, receipt].map(u64::to_le_bytes);
                let mut digits = itoa::Buffer::new();
                let lifetime = digits.format(key.meter().window.millis());
                let command = [
                    b"SET",
                    key.as_bytes(),
                    value.as_flattened(),
                    b"NX",
                    b"PX",
                    lifetime.as_bytes(),
                ];
                let reply = router
                    .send(
                        key.as_str(),
                        |out| pack(out, command.len(), command),
                        deadline,
                    )
                    .await?;
                Ok((reply != Value::Nil).then(|| verdict([0, 0])))
            }
            Action::GiveBack(_) if self.has_getdel.get() != Some(&false) => {
                let reply = router.send_optional("GETDEL", key.as_str(), deadline).await;
                // A timeout says nothing of the command, but a proxy may refuse one by hanging up.
                if reply.is_ok()
                    || (!matches!(reply, Err(StoreError::NotApplied(_)))
                        && Instant::now() < deadline)
                {
                    self.has_getdel.get_or_init(|| reply.is_ok());
                }
                match reply {
                    Ok(Value::Nil) => Ok(Some(verdict([0, 0]))),
                    Ok(Value::BulkString(value)) => {
                        Ok(Some(verdict(words(&value).ok_or_else(foreign_value)?)))
                    }
                    Ok(_) | Err(StoreError::Key(_)) => Ok(None),
                    Err(error) => Err(error),
                }
            }
            _ => Ok(None),
        }
    }
}
