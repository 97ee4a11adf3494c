//! Gives a top-up its true end, once the billing period that it was added to has one.
//!
//! Until then it ends by the anchor of each call. That would go wrong if the anchor changed, since
//! a period with a cost in it keeps its dates. Every replica does this, and the first one wins.

use std::time::Duration;

use super::json::only_client;
use crate::admin::Admin;
use crate::model::{AnchorSource, Intent, UnixTime};
use crate::overrides::Override;
use crate::runtime::Worker;

const ROUND_PAUSE: Duration = Duration::from_secs(2);
/// Each takes one store call.
const TOP_UPS_PER_ROUND: usize = 128;

pub(crate) async fn date_top_ups(admin: Admin) {
    let worker = &admin.context.worker;
    let table = admin.overrides.table();
    let mut after = None;
    loop {
        tokio::time::sleep(ROUND_PAUSE).await;
        if table.count() == 0 {
            continue;
        }
        let listed = table.list(after, worker.engine().now().0);
        let undated = listed.filter(|each| each.undated_period().is_some());
        let round: Vec<_> = undated.take(TOP_UPS_PER_ROUND).collect();
        after = round.get(TOP_UPS_PER_ROUND - 1).map(|last| last.id());
        for top_up in round {
            // After a failure it is still undated, and a later round comes back to it.
            if let Some(dated) = dated(&top_up, worker).await {
                _ = admin.overrides.amend(dated).await;
            }
        }
    }
}

/// `None` while its period has no dates, or cannot be read.
pub(crate) async fn dated(top_up: &Override, worker: &Worker) -> Option<Override> {
    let holds = UnixTime(top_up.undated_period()?.holds);
    let active = worker.engine().rules()?;
    let rule = top_up.scope.rules_reached(active.set()).first().copied();
    let mut subject = only_client(&top_up.scope, rule)?;
    subject.by_digest = top_up.scope.hashed.then_some(0);
    let request = subject.request(Intent::DryRun, 0);
    let all = worker.periods(request).await.ok()?;

    let window = top_up.effect.target()?.window_seconds;
    let mut of_window = all.iter();
    let target = of_window.find(|(meter, _)| Some(meter.window.seconds()) == window);
    let (_, periods) = target.or(all.first())?;
    if periods.open.anchoring.source == AnchorSource::Fallback {
        return None;
    }
    let mut kept = periods.ended.iter().chain([&periods.open.period]);
    let period = kept.find(|it| it.used > 0 && (it.start..it.end).contains(&holds))?;
    Some(top_up.dated(period.end.0))
}
