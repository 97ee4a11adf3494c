//! Lists keys with `SCAN`, on one master after another.

use redis::FromRedisValue;

use super::router::Router;
use crate::model::ValueDigest;
use crate::store::StoreError;
use crate::store::listing::{KeyPage, KeyWalk, ListError, cursor};

/// Gives the keys that end in `suffix`, without it.
pub(super) async fn scan(
    router: &Router,
    walk: KeyWalk<'_>,
    suffix: &str,
) -> Result<KeyPage, ListError> {
    // A server's cursor means nothing to another, so ours names the server, and not its place in the list.
    let name = |address: String| ValueDigest::of(address.as_bytes()).short();
    let mut masters: Vec<_> = router
        .masters()
        .await?
        .into_iter()
        .map(|node| (name(node.address.to_string()), node))
        .collect();
    masters.sort_unstable_by_key(|(name, _)| *name);
    let (index, from) = match walk.position()? {
        Some((name, at)) => (
            masters
                .iter()
                .position(|(each, _)| *each == name)
                .ok_or(ListError::Cursor)?,
            at,
        ),
        None => (0, 0),
    };
    let Some((name, node)) = masters.get(index) else {
        return Ok(KeyPage {
            keys: Vec::new(),
            next: None,
        });
    };

    let literal = walk.prefix.chars().flat_map(|each| ['\\', each]);
    let pattern: String = literal.chain(['*']).collect();
    let mut command = redis::cmd("SCAN");
    command
        .arg(from)
        .arg("MATCH")
        .arg(pattern)
        .arg("COUNT")
        .arg(walk.count);
    let reply = node
        .send(
            |out| command.write_packed_command(out),
            false,
            router.deadline(),
        )
        .await;
    let reply = <(u64, Vec<Vec<u8>>)>::from_redis_value(reply.map_err(StoreError::from)?);
    let (to, keys) =
        reply.map_err(|_| StoreError::Key("Redis gave an odd reply to SCAN".into()))?;
    let next = if to == 0 {
        masters.get(index + 1).map(|(name, _)| (*name, 0))
    } else {
        Some((*name, to))
    };
    Ok(KeyPage {
        keys: keys
            .into_iter()
            .filter_map(|key| Some(str::from_utf8(&key).ok()?.strip_suffix(suffix)?.to_owned()))
            .collect(),
        next: next.map(cursor),
    })
}
