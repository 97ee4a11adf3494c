//! From xDS resources to rules, through the same compiler as files.

use prost::Message;
use prost_types::value::Kind;
use prost_types::{Any, Struct};
use serde_json::{Map, Value};

use super::TYPE_URL;
use super::wire::ratelimit::config::ratelimit::v3::rate_limit_descriptor::Policy;
use super::wire::ratelimit::config::ratelimit::v3::{RateLimitConfig, RateLimitDescriptor};
use crate::model::{Unit, ValueDigest};
use crate::rules::spec::{DescriptorSpec, DomainSpec, LimitSpec, Located};
use crate::rules::{self, Loaded, Options, Place, Problems};

/// By their numbers on the wire, from 1.
const UNITS: [Unit; 7] = [
    Unit::Second,
    Unit::Minute,
    Unit::Hour,
    Unit::Day,
    Unit::Month,
    Unit::Year,
    Unit::Week,
];
/// A place repeats those above it, so each part is kept short.
const MAX_PART_CHARS: usize = 80;

pub(super) fn load(resources: Vec<Any>, options: &Options) -> Result<Loaded, Problems> {
    let digests = resources
        .iter()
        .map(|resource| ValueDigest::of(&resource.value))
        .collect();
    let domains = resources.into_iter().enumerate().map(|(index, resource)| {
        let unnamed = format!("resource {}", index + 1);
        let refuse = |cause: String| Problems::of(Place::whole(unnamed.as_str()), cause);
        if resource.type_url != TYPE_URL {
            return Err(refuse(format!(
                "its type is {:?}, not {TYPE_URL}",
                resource.type_url
            )));
        }
        let config = RateLimitConfig::decode(&resource.value[..])
            .map_err(|error| refuse(error.to_string()))?;
        let place = Place::whole(if config.name.is_empty() {
            unnamed
        } else {
            short(&config.name)
        });
        Ok(DomainSpec {
            descriptors: descriptors(config.descriptors, &place),
            name: config.domain,
            place,
            ..DomainSpec::default()
        })
    });
    rules::compile(domains.collect::<Result<_, _>>()?, options)
        .map(|loaded| loaded.with_digest_of(digests))
}

/// A resource has no lines, so a place is the way down to the descriptor: `resource/key=value/key`.
fn descriptors(descriptors: Vec<RateLimitDescriptor>, above: &Place) -> Vec<DescriptorSpec> {
    let specs = descriptors.into_iter().map(|descriptor| {
        let equals = if descriptor.value.is_empty() { "" } else { "=" };
        let part = short(&format!("{}{equals}{}", descriptor.key, descriptor.value));
        let place = Place::whole(format!("{}/{part}", above.file));
        DescriptorSpec {
            key: descriptor.key,
            value: descriptor.value,
            rate_limit: descriptor.rate_limit.map(|policy| limit(policy, &place)),
            shadow_mode: descriptor.shadow_mode,
            quota_mode: descriptor.quota_mode,
            detailed_metric: descriptor.detailed_metric,
            metadata: descriptor.metadata.map(object),
            descriptors: self::descriptors(descriptor.descriptors, &place),
            place,
            ..DescriptorSpec::default()
        }
    });
    specs.collect()
}

fn limit(policy: Policy, place: &Place) -> LimitSpec {
    let replaces = policy.replaces.into_iter().map(|each| Located {
        place: place.clone(),
        value: each.name,
    });
    LimitSpec {
        place: place.clone(),
        unit: (1..)
            .zip(UNITS)
            .find_map(|(number, unit)| (number == policy.unit).then_some(unit)),
        requests_per_unit: Some(policy.requests_per_unit.into()),
        unlimited: policy.unlimited,
        name: policy.name,
        replaces: replaces.collect(),
        ..LimitSpec::default()
    }
}

fn short(text: &str) -> String {
    text.chars().take(MAX_PART_CHARS).collect()
}

fn object(fields: Struct) -> Map<String, Value> {
    fields
        .fields
        .into_iter()
        .map(|(key, value)| (key, json(value)))
        .collect()
}

fn json(value: prost_types::Value) -> Value {
    match value.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(json).collect(),
        Some(Kind::StructValue(fields)) => object(fields).into(),
    }
}
