//! What a reply carries besides its statuses: headers and a body for the client, and metadata for
//! later filters.

use std::collections::BTreeMap;

use foldhash::HashSet;
use indexmap::IndexMap;
use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::{Map, Value, json};

use crate::config::{HeaderNames, ReplySettings};
use crate::decide::{Backend, Reading, ietf_headers};
use crate::metrics::rule_name;
use crate::model::Window;
use crate::proto::rate_limit_response::DescriptorStatus;
use crate::proto::{HeaderValue, RateLimitDescriptor, RateLimitRequest, RateLimitResponse};
use crate::rules::Placeholders;
use crate::runtime::{Outcome, Standing, Status};

/// A call may have thousands of different windows, and proxies refuse that many headers.
const MAX_PER_UNIT_WINDOWS: usize = 16;

impl ReplySettings {
    /// Whether `add_to` needs the request as it came.
    pub(super) fn quotes_request(&self) -> bool {
        self.response_metadata
    }

    pub(super) fn add_to(
        &self,
        response: &mut RateLimitResponse,
        outcome: &Outcome,
        request: Option<&RateLimitRequest>,
    ) {
        if self.per_unit_headers {
            response.response_headers_to_add = per_unit_headers(outcome);
        }
        if (self.response_headers || self.request_headers)
            && let Some(status) = tightest(&response.statuses, outcome)
        {
            if self.response_headers {
                let headers = limit_headers(&self.response_header_names, status);
                response.response_headers_to_add.extend(headers);
            }
            if self.request_headers {
                let headers = limit_headers(&self.request_header_names, status);
                response.request_headers_to_add.extend(headers);
            }
        }
        if self.ietf_headers {
            let headers = ietf_headers(outcome.readings()).into_iter().flatten();
            response
                .response_headers_to_add
                .extend(headers.map(|(key, value)| HeaderValue {
                    key: key.into(),
                    value,
                }));
        }
        add_on_deny(response, outcome);
        response.dynamic_metadata = request.map(|request| to_struct(metadata(request, outcome)));
    }
}

/// The last descriptor that denies the call, or else the one with the least left.
fn tightest<'s>(
    statuses: &'s [DescriptorStatus],
    outcome: &Outcome,
) -> Option<&'s DescriptorStatus> {
    let denying = outcome
        .statuses
        .iter()
        .rposition(|status| status.over_limit && status.quota_group.is_none());
    match denying {
        Some(index) => statuses.get(index),
        None => statuses
            .iter()
            .filter(|status| status.current_limit.is_some())
            .min_by_key(|status| status.limit_remaining),
    }
}

fn limit_headers(names: &HeaderNames, status: &DescriptorStatus) -> Vec<HeaderValue> {
    let (Some(limit), Some(reset)) = (&status.current_limit, status.duration_until_reset) else {
        return Vec::new();
    };
    vec![
        header(&names.limit, limit.requests_per_unit),
        header(&names.remaining, status.limit_remaining),
        header(&names.reset, reset.seconds),
    ]
}

/// For each length of window, from the shortest, the limit with the least left.
fn per_unit_headers(outcome: &Outcome) -> Vec<HeaderValue> {
    let mut tightest: BTreeMap<_, &Reading> = BTreeMap::new();
    for reading in outcome.readings() {
        let Some(window) = reading.window() else {
            continue;
        };
        let kept = tightest
            .entry((window.seconds(), unit_suffix(window)))
            .or_insert(reading);
        if reading.remaining() < kept.remaining() {
            *kept = reading;
        }
    }
    let mut headers = Vec::new();
    for ((_, unit), reading) in tightest.into_iter().take(MAX_PER_UNIT_WINDOWS) {
        headers.push(header(
            format!("RateLimit-Limit-{unit}"),
            reading.limit.capacity(),
        ));
        headers.push(header(
            format!("RateLimit-Remaining-{unit}"),
            reading.remaining(),
        ));
    }
    headers
}

/// `Minutes`, or `15Minutes` for a window of fifteen.
fn unit_suffix(window: Window) -> String {
    let (initial, rest) = window.unit().name().split_at(1);
    let unit = format!("{}{rest}s", initial.to_uppercase());
    match window.multiplier() {
        1 => unit,
        multiplier => format!("{multiplier}{unit}"),
    }
}

fn header(name: impl Into<String>, value: impl ToString) -> HeaderValue {
    HeaderValue {
        key: name.into(),
        value: value.to_string(),
    }
}

/// Adds the body and headers of `on_deny`. Only a denied call gets them: on an admitted one, Envoy
/// would join a `content-type` to the application's.
fn add_on_deny(response: &mut RateLimitResponse, outcome: &Outcome) {
    let Some((status, reading)) = outcome.longest_denial() else {
        return;
    };
    let Some(on_deny) = outcome.on_deny(status) else {
        return;
    };
    let name = reading.public_name();
    let blanks = Placeholders {
        retry_after: reading.retry_after(),
        limit: reading.limit.requests_per_unit,
        name: &name,
    };
    response.raw_body = on_deny.body(blanks).into();
    response.response_headers_to_add.extend(
        on_deny
            .headers(blanks)
            .map(|(key, value)| HeaderValue { key, value }),
    );
}

fn metadata(request: &RateLimitRequest, outcome: &Outcome) -> Map<String, Value> {
    let mut fields = Map::new();
    fields.insert(
        "domain".into(),
        String::from_utf8_lossy(&request.domain).into(),
    );
    fields.insert(
        "descriptors".into(),
        request.descriptors.iter().map(describe).collect(),
    );
    if request.hits_addend != 0 {
        fields.insert("hitsAddend".into(), request.hits_addend.into());
    }
    let over = outcome.statuses.iter().filter(|status| status.over_limit);
    let spent_groups: HashSet<u16> = over.filter_map(|status| status.quota_group).collect();
    let passes = |status: &Status| {
        let is_spent = status
            .quota_group
            .is_some_and(|group| spent_groups.contains(&group));
        !status.over_limit && !is_spent
    };
    // Even an empty list is sent: without one, Envoy AI Gateway would route to any backend.
    if outcome
        .statuses
        .iter()
        .any(|status| status.quota_group.is_some())
    {
        let backends = passed_backends(request, outcome.statuses.iter().map(passes));
        fields.insert("passedBackends".into(), backends);
    }
    let admits =
        |status: &&Status| passes(status) && matches!(status.standing, Standing::Limited(_));
    let rules = outcome
        .statuses
        .iter()
        .filter(admits)
        .filter_map(|status| outcome.rule(status));
    let mut merged = Map::new();
    for metadata in rules.filter_map(|rule| rule.metadata.as_ref()) {
        merge(&mut merged, metadata);
    }
    if !merged.is_empty() {
        fields.insert("metadata".into(), merged.into());
    }
    if let Some((status, reading)) = outcome.longest_denial() {
        let rule = outcome.matched(status).map(rule_name);
        let denied_by = json!({ "rule": rule, "limit": reading.public_name() });
        fields.insert("denied_by".into(), denied_by);
    }
    fields
}

/// The backends that the request names and whose descriptors all pass, in the request's order.
fn passed_backends(request: &RateLimitRequest, passes: impl Iterator<Item = bool>) -> Value {
    let mut backends = IndexMap::new();
    for (descriptor, passes) in request.descriptors.iter().zip(passes) {
        let entries = descriptor
            .entries
            .iter()
            .map(|entry| (&entry.key[..], &entry.value[..]));
        if let Some(backend) = Backend::named_by(entries) {
            *backends.entry(backend).or_insert(true) &= passes;
        }
    }
    backends.retain(|_, passes| *passes);
    let objects = backends.keys().map(|backend| {
        json!({
            Backend::NAME_KEY: String::from_utf8_lossy(backend.name),
            Backend::MODEL_KEY: String::from_utf8_lossy(backend.model),
        })
    });
    objects.collect()
}

fn describe(descriptor: &RateLimitDescriptor) -> Value {
    let entries = descriptor
        .entries
        .iter()
        .map(|entry| [&entry.key[..], b"=", &entry.value].concat());
    let entries: Value = entries
        .map(|entry| String::from_utf8_lossy(&entry).into_owned())
        .collect();
    let mut fields = json!({ "entries": entries });
    if let Some(limit) = &descriptor.limit {
        fields["limit"] = format!(
            "requests_per_unit:{} unit:{}",
            limit.requests_per_unit,
            limit.unit().as_str_name()
        )
        .into();
    }
    if let Some(cost) = descriptor.hits_addend {
        fields["hitsAddend"] = cost.into();
    }
    fields
}

/// Objects merge; otherwise the earlier value stays.
fn merge(earlier: &mut Map<String, Value>, later: &Map<String, Value>) {
    for (key, value) in later {
        match (earlier.get_mut(key), value) {
            (Some(Value::Object(earlier)), Value::Object(later)) => merge(earlier, later),
            (Some(_), _) => {}
            (None, _) => _ = earlier.insert(key.clone(), value.clone()),
        }
    }
}

fn to_struct(fields: Map<String, Value>) -> Struct {
    Struct {
        fields: fields
            .into_iter()
            .map(|(key, value)| (key, to_value(value)))
            .collect(),
    }
}

fn to_value(value: Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => Kind::NullValue(0),
        Value::Bool(flag) => Kind::BoolValue(flag),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text),
        Value::Array(items) => Kind::ListValue(ListValue {
            values: items.into_iter().map(to_value).collect(),
        }),
        Value::Object(fields) => Kind::StructValue(to_struct(fields)),
    };
    kind.into()
}
