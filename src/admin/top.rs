//! `GET /top`: the subjects that called this replica most, or were denied most, in the last minute.
//!
//! Each worker keeps a bounded summary of its busiest subjects (see `metrics`). This route merges
//! and ranks those summaries, and reads nothing from the store.

use std::cmp::Reverse;
use std::time::Instant;

use axum::extract::State;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::lists::ListedSubject;
use super::lists::{SubjectFilter, page_size, short_rule_name};
use super::{Admin, in_background};
use crate::http_api::{ApiError, Identity, Query, TextEntry};
use crate::metrics::{Activity, Busy, Form};
use crate::model::{Descriptor, Entry, Intent, ValueDigest};
use crate::overrides::compose;
use crate::runtime::Engine;

const DEFAULT_PAGE_SIZE: usize = 100;

#[derive(Serialize, ToSchema)]
pub(super) struct TopReply {
    /// Busiest first.
    subjects: Vec<BusySubject>,
}

#[derive(Serialize, ToSchema)]
struct BusySubject {
    #[serde(flatten)]
    subject: ListedSubject,
    /// Calls that charged it, whatever their cost.
    hits: u64,
    /// Those of them that were over its limit, including any that shadow mode let through.
    denied: u64,
    /// Present, and true, if the subject is in shadow mode, so that those calls are let through.
    #[serde(skip_serializing_if = "Option::is_none")]
    shadow: Option<bool>,
}

/// Find the busiest subjects
///
/// Those of this replica, over the last 60 to 80 seconds. The counts are exact up to 1,024
/// subjects. With more, a count may be short by a thousandth of all the calls, or of all the
/// denials.
#[utoipa::path(
    get,
    path = "/top",
    params(
        (
            "by" = Option<String>,
            Query,
            description = "`denied`, the default, which leaves out subjects with no denial; or \
                `hits`.",
        ),
        ("domain" = Option<String>, Query, description = "Only the subjects of this domain."),
        (
            "rule" = Option<String>,
            Query,
            description = "Only those that reach the rule of this name.",
        ),
        ("filter" = Option<String>, Query, description = "Words that must all be in the subject."),
        (
            "page_size" = Option<u32>,
            Query,
            minimum = 1,
            maximum = 10000,
            description = "How many; 100 by default.",
        ),
    ),
    responses((status = 200, description = "The subjects.", body = TopReply)),
)]
pub(super) async fn top(
    State(admin): State<Admin>,
    Extension(identity): Extension<Identity>,
    mut query: Query,
) -> Result<Json<TopReply>, ApiError> {
    let by_denied = match query.take("by")?.as_deref() {
        None | Some("denied") => true,
        Some("hits") => false,
        Some(_) => return Err(ApiError::field("by", "must be `denied` or `hits`")),
    };
    let filter = SubjectFilter::take_from(&mut query, identity.scope)?;
    let size = page_size(&mut query, DEFAULT_PAGE_SIZE)?;
    query.finish()?;
    in_background(move || {
        let engine = admin.context.worker.engine();

        let mut activities = engine.metrics().busiest(Instant::now());
        activities.retain(|activity| !by_denied || activity.denied > 0);
        // Ties go by label, so that the order is the same from one poll to the next.
        let rank = |activity: &Activity| {
            Reverse((
                if by_denied {
                    activity.denied
                } else {
                    activity.calls
                },
                activity.calls,
            ))
        };
        activities
            .sort_unstable_by(|a, b| rank(a).cmp(&rank(b)).then_with(|| a.label.cmp(&b.label)));
        let subjects = activities
            .iter()
            .map(|activity| BusySubject::of(activity, engine));
        let subjects = subjects.filter(|each| filter.accepts(&each.subject));
        Ok(Json(TopReply {
            subjects: subjects.take(size).collect(),
        }))
    })
    .await
}

impl BusySubject {
    /// Decodes a summary's label. Under `--hash-values`, values are shown as digests.
    fn of(activity: &Activity, engine: &Engine) -> Self {
        let hash = engine.behaviour().keys.hashes_values();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut texts = Busy::texts(&activity.label);
        let domain = texts.next().map_or(&[][..], |(_, domain)| domain);
        let mut subject = ListedSubject {
            domain: text(domain),
            ..ListedSubject::default()
        };
        let mut entries = Vec::new();
        while let (Some((_, key)), Some((form, value))) = (texts.next(), texts.next()) {
            entries.push(Entry::new(key, value));
            subject.values_hashed |= hash || form == Form::Digest;
            if form == Form::Network {
                subject.networks.push(text(key));
            }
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
        let active = engine.rules();
        let rule = active.as_ref().and_then(|active| {
            let id = active.set().domain(domain)?.find(&entries)?;
            Some(&active.set().rules()[id])
        });
        subject.rule = rule.map(short_rule_name);
        let descriptor = Descriptor::new(entries, Intent::DryRun, 0);
        let overrides =
            engine
                .overrides()
                .covering_descriptor(domain, &descriptor, rule, engine.clock.now());
        let is_shadow = engine.behaviour().shadow_mode
            || compose(&overrides, rule, None, &|_| true).is_shadow(rule);
        Self {
            subject,
            hits: activity.calls,
            denied: activity.denied,
            shadow: is_shadow.then_some(true),
        }
    }
}
