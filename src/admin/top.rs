//! `GET /top`: this replica's busiest subjects.

use std::cmp::Reverse;
use std::time::Instant;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use super::seen::SeenSubject;
use super::selection::{Narrowing, name_of, page_size};
use super::{Admin, in_background};
use crate::http_api::subject::{ApiError, Query, TextEntry};
use crate::metrics::{Activity, Busy, Form};
use crate::model::{Entry, ValueDigest};
use crate::rules::RuleSet;

const DEFAULT_PAGE_SIZE: usize = 100;

#[derive(Serialize, ToSchema)]
pub(super) struct TopReply {
    /// Busiest first.
    subjects: Vec<BusySubject>,
}

#[derive(Serialize, ToSchema)]
struct BusySubject {
    #[serde(flatten)]
    subject: SeenSubject,
    /// Calls that charged it, whatever their cost.
    hits: u64,
    /// Those of them that were over its limit, including any that shadow mode let through.
    denied: u64,
}

/// Find the busiest subjects
///
/// Those of this replica, over the last 60 to 80 seconds. The counts are exact up to 1,024 subjects. With more, a count
/// may be short by a thousandth of all the calls, or of all the denials.
#[utoipa::path(
    get,
    path = "/top",
    params(
        ("by" = Option<String>, Query, description = "`denied`, the default, which leaves out subjects with no denial; or `hits`."),
        ("domain" = Option<String>, Query, description = "Only the subjects of this domain."),
        ("rule" = Option<String>, Query, description = "Only those that reach the rule of this name."),
        ("page_size" = Option<u32>, Query, minimum = 1, maximum = 10000, description = "How many; 100 by default."),
    ),
    responses((status = 200, description = "The subjects.", body = TopReply)),
)]
pub(super) async fn top(
    State(admin): State<Admin>,
    mut query: Query,
) -> Result<Json<TopReply>, ApiError> {
    let by_denied = match query.take("by")?.as_deref() {
        None | Some("denied") => true,
        Some("hits") => false,
        Some(_) => return Err(ApiError::field("by", "must be `denied` or `hits`")),
    };
    let (narrowing, size) = (
        Narrowing::take_from(&mut query)?,
        page_size(&mut query, DEFAULT_PAGE_SIZE)?,
    );
    query.finish()?;
    in_background(move || {
        let engine = admin.context.worker.engine();
        let (rules, hash) = (engine.rules(), engine.behaviour().keys.hashes_values());
        let mut tallies = engine.metrics().busiest(Instant::now());
        tallies.retain(|tally| !by_denied || tally.denied > 0);
        // The label settles ties, so that the order holds still between two polls.
        let rank = |tally: &Activity| {
            Reverse((
                if by_denied { tally.denied } else { tally.calls },
                tally.calls,
            ))
        };
        tallies.sort_unstable_by(|a, b| rank(a).cmp(&rank(b)).then_with(|| a.label.cmp(&b.label)));
        let subjects = tallies.iter().map(|tally| BusySubject {
            subject: subject_of(
                &tally.label,
                rules.as_deref().map(|rules| rules.set()),
                hash,
            ),
            hits: tally.calls,
            denied: tally.denied,
        });
        let subjects = subjects
            .filter(|each| narrowing.admits(&each.subject.domain, each.subject.rule.as_deref()));
        Ok(Json(TopReply {
            subjects: subjects.take(size).collect(),
        }))
    })
    .await
}

fn subject_of(label: &[u8], rules: Option<&RuleSet>, hash: bool) -> SeenSubject {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut texts = Busy::texts(label);
    let domain = texts.next().map_or(&[][..], |(_, domain)| domain);
    let (mut subject, mut entries) = (
        SeenSubject {
            domain: text(domain),
            ..SeenSubject::default()
        },
        Vec::new(),
    );
    while let (Some((_, key)), Some((form, value))) = (texts.next(), texts.next()) {
        entries.push(Entry::new(key, value));
        subject.values_hashed |= hash || form == Form::Digest;
        subject
            .networks
            .extend((form == Form::Network).then(|| text(key)));
        let value = if hash && form != Form::Digest {
            ValueDigest::of(value).to_string()
        } else {
            text(value)
        };
        subject.entries.push(TextEntry {
            key: text(key),
            value,
        });
    }
    subject.rule = rules.and_then(|rules| {
        Some(name_of(
            &rules.rules()[rules.domain(domain)?.find(&entries)?],
        ))
    });
    subject
}
