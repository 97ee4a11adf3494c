//! The estimate of a hold whose id is not repeated, by plain commands that cost Redis a quarter of
//! a script call.
//!
//! A hold is one `SET NX`, and its settle one `GETDEL`. `algorithm/estimates.lua` has the format,
//! and takes every call that these leave untouched.

use std::sync::OnceLock;

use redis::Value;
use tokio::time::Instant;

use super::connection::pack;
use super::node::Deadline;
use super::router::Router;
use crate::algorithm::{Content, decode_lone_entry, encode_early_settle, encode_estimate};
use crate::model::{EstimateOp, EstimateReply, Key, Millis};
use crate::store::{StoreError, foreign_value};

#[derive(Default)]
pub(super) struct LoneEstimates {
    /// Redis before 6.2, some proxies and an ACL without it refuse GETDEL. The first one shows.
    has_getdel: OnceLock<bool>,
}

impl LoneEstimates {
    /// `None` if the script must do it.
    pub(super) async fn apply(
        &self,
        router: &Router,
        key: &Key,
        op: EstimateOp,
        deadline: Deadline<'_>,
    ) -> Result<Option<EstimateReply>, StoreError> {
        match op {
            EstimateOp::Save { estimate, lifetime } => {
                let is_set = set_new(router, key, encode_estimate(estimate), lifetime, deadline);
                Ok(is_set.await?.then_some(EstimateReply::Saved))
            }
            EstimateOp::Claim { .. } if self.has_getdel.get() == Some(&false) => Ok(None),
            EstimateOp::Claim { leave, lifetime } => {
                let found = match self.getdel(router, key, deadline).await {
                    Ok(Value::Nil) => None,
                    Ok(Value::BulkString(value)) => {
                        Some(decode_lone_entry(&value).ok_or_else(foreign_value)?)
                    }
                    Ok(_) | Err(StoreError::Key(_)) => return Ok(None),
                    Err(error) => return Err(error),
                };
                match found {
                    Some(Content::Estimate(estimate)) => {
                        return Ok(Some(EstimateReply::Claimed(estimate)));
                    }
                    // The id is repeated, and its earlier settle must go on waiting.
                    Some(Content::Settle(earlier)) => {
                        set_new(
                            router,
                            key,
                            encode_early_settle(earlier),
                            lifetime,
                            deadline,
                        )
                        .await?;
                        return Ok(None);
                    }
                    None => {}
                }
                let Some(settle) = leave else {
                    return Ok(Some(EstimateReply::Unknown));
                };
                // If the hold has come in between, the key is taken, and the script claims it.
                let is_set = set_new(router, key, encode_early_settle(settle), lifetime, deadline);
                Ok(is_set.await?.then_some(EstimateReply::Unknown))
            }
        }
    }

    async fn getdel(
        &self,
        router: &Router,
        key: &Key,
        deadline: Deadline<'_>,
    ) -> Result<Value, StoreError> {
        let reply = router.send_optional("GETDEL", key.as_str(), deadline).await;
        // A timeout says nothing of the command, but a proxy may refuse one by hanging up.
        let is_telling = match &reply {
            Ok(_) => true,
            Err(StoreError::NotApplied(_)) => false,
            Err(_) => Instant::now() < deadline.at,
        };
        if is_telling {
            self.has_getdel.get_or_init(|| reply.is_ok());
        }
        reply
    }
}

/// Returns whether the key was free.
async fn set_new(
    router: &Router,
    key: &Key,
    words: [u64; 2],
    lifetime: Millis,
    deadline: Deadline<'_>,
) -> Result<bool, StoreError> {
    let value = words.map(u64::to_le_bytes);
    let mut digits = itoa::Buffer::new();
    let lifetime = digits.format(lifetime).as_bytes();
    let command = [
        b"SET",
        key.as_bytes(),
        value.as_flattened(),
        b"NX",
        b"PX",
        lifetime,
    ];
    let write = |out: &mut Vec<u8>| pack(out, command.len(), command);
    Ok(router.send(key.as_str(), write, deadline).await? != Value::Nil)
}
