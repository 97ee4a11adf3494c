//! What a reply carries besides its statuses: headers and a body for the client, and metadata for
//! later filters.

use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::{Map, Value, json};

use crate::config::ReplySettings;
use crate::decide::ietf_headers;
use crate::proto::rate_limit_response::DescriptorStatus;
use crate::proto::{HeaderValue, RateLimitDescriptor, RateLimitRequest, RateLimitResponse};
use crate::rules::Placeholders;
use crate::runtime::{Outcome, Standing, Status};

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
        all_are_quotas: bool,
    ) {
        if self.response_headers {
            response.response_headers_to_add = self
                .headers(&response.statuses, outcome, all_are_quotas)
                .unwrap_or_default();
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

    /// They describe the last descriptor that denies the call, or else the one with the least left.
    fn headers(
        &self,
        statuses: &[DescriptorStatus],
        outcome: &Outcome,
        all_are_quotas: bool,
    ) -> Option<Vec<HeaderValue>> {
        let is_quota =
            |status| all_are_quotas || outcome.rule(status).is_some_and(|rule| rule.quota_mode);
        let denying = outcome
            .statuses
            .iter()
            .rposition(|status| status.over_limit && !is_quota(status));
        let limited = statuses
            .iter()
            .filter(|status| status.current_limit.is_some());
        let status = denying
            .and_then(|index| statuses.get(index))
            .or(limited.min_by_key(|each| each.limit_remaining))?;
        let headers = [
            (
                &self.limit_header,
                status.current_limit.as_ref()?.requests_per_unit.into(),
            ),
            (&self.remaining_header, status.limit_remaining.into()),
            (&self.reset_header, status.duration_until_reset?.seconds),
        ];
        Some(
            headers
                .map(|(key, value)| HeaderValue {
                    key: key.clone(),
                    value: i64::to_string(&value),
                })
                .into(),
        )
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
    let admits =
        |status: &&Status| !status.over_limit && matches!(status.standing, Standing::Limited(_));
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
    fields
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
