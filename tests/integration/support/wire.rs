//! Envoy's rate limit messages, written apart from `proto/` so that a wrong field number there
//! fails a test.

use prost::Message;

pub(crate) const OK: i32 = 1;
pub(crate) const OVER_LIMIT: i32 = 2;

pub(crate) const SECOND: i32 = 1;
pub(crate) const MINUTE: i32 = 2;
pub(crate) const HOUR: i32 = 3;
pub(crate) const DAY: i32 = 4;
pub(crate) const MONTH: i32 = 5;
pub(crate) const YEAR: i32 = 6;
pub(crate) const WEEK: i32 = 7;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Request {
    #[prost(bytes, tag = "1")]
    pub(crate) domain: Vec<u8>,
    #[prost(message, repeated, tag = "2")]
    pub(crate) descriptors: Vec<Descriptor>,
    #[prost(uint32, tag = "3")]
    pub(crate) hits_addend: u32,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Descriptor {
    #[prost(message, repeated, tag = "1")]
    pub(crate) entries: Vec<Entry>,
    #[prost(message, optional, tag = "2")]
    pub(crate) limit: Option<Override>,
    #[prost(message, optional, tag = "3")]
    pub(crate) hits_addend: Option<u64>,
    #[prost(bool, tag = "4")]
    pub(crate) is_negative_hits: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Entry {
    #[prost(bytes, tag = "1")]
    pub(crate) key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub(crate) value: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Override {
    #[prost(uint32, tag = "1")]
    pub(crate) requests_per_unit: u32,
    #[prost(int32, tag = "2")]
    pub(crate) unit: i32,
    #[prost(message, optional, tag = "3")]
    pub(crate) unit_multiplier: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Response {
    #[prost(int32, tag = "1")]
    pub(crate) overall_code: i32,
    #[prost(message, repeated, tag = "2")]
    pub(crate) statuses: Vec<DescriptorStatus>,
    #[prost(message, repeated, tag = "3")]
    pub(crate) response_headers_to_add: Vec<Header>,
    #[prost(message, repeated, tag = "4")]
    pub(crate) request_headers_to_add: Vec<Header>,
    #[prost(message, optional, tag = "6")]
    pub(crate) dynamic_metadata: Option<prost_types::Struct>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct DescriptorStatus {
    #[prost(int32, tag = "1")]
    pub(crate) code: i32,
    #[prost(message, optional, tag = "2")]
    pub(crate) current_limit: Option<Limit>,
    #[prost(uint32, tag = "3")]
    pub(crate) limit_remaining: u32,
    #[prost(message, optional, tag = "4")]
    pub(crate) duration_until_reset: Option<prost_types::Duration>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Limit {
    #[prost(uint32, tag = "1")]
    pub(crate) requests_per_unit: u32,
    #[prost(int32, tag = "2")]
    pub(crate) unit: i32,
    #[prost(string, tag = "3")]
    pub(crate) name: String,
    #[prost(message, optional, tag = "4")]
    pub(crate) unit_multiplier: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Header {
    #[prost(string, tag = "1")]
    pub(crate) key: String,
    #[prost(string, tag = "2")]
    pub(crate) value: String,
}

pub(crate) fn request(
    domain: impl AsRef<[u8]>,
    descriptors: impl IntoIterator<Item = Descriptor>,
) -> Request {
    Request {
        domain: domain.as_ref().into(),
        descriptors: descriptors.into_iter().collect(),
        hits_addend: 0,
    }
}

/// A descriptor of one entry. `Descriptor::and` adds more.
pub(crate) fn descriptor(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Descriptor {
    Descriptor::default().and(key, value)
}

impl Descriptor {
    pub(crate) fn and(mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        self.entries.push(Entry {
            key: key.as_ref().into(),
            value: value.as_ref().into(),
        });
        self
    }

    pub(crate) fn cost(self, cost: u64) -> Self {
        Self {
            hits_addend: Some(cost),
            ..self
        }
    }

    pub(crate) fn refund(self, cost: u64) -> Self {
        Self {
            is_negative_hits: true,
            ..self.cost(cost)
        }
    }

    pub(crate) fn overridden(self, requests_per_unit: u32, unit: i32) -> Self {
        Self {
            limit: Some(Override {
                requests_per_unit,
                unit,
                unit_multiplier: None,
            }),
            ..self
        }
    }
}

impl Response {
    /// Envoy takes an unknown code for OK, so one fails the test here.
    #[track_caller]
    pub(crate) fn allowed(&self) -> bool {
        assert!(matches!(self.overall_code, OK | OVER_LIMIT), "{self:?}");
        self.overall_code == OK
    }

    /// Whether the call was allowed, and what is left for its only descriptor.
    #[track_caller]
    pub(crate) fn verdict(&self) -> (bool, u32) {
        (self.allowed(), self.status().limit_remaining)
    }

    #[track_caller]
    pub(crate) fn status(&self) -> &DescriptorStatus {
        assert_eq!(self.statuses.len(), 1, "{self:?}");
        &self.statuses[0]
    }

    /// The code and what is left, for each descriptor.
    pub(crate) fn verdicts(&self) -> Vec<(i32, u32)> {
        self.statuses
            .iter()
            .map(|status| (status.code, status.limit_remaining))
            .collect()
    }
}

impl DescriptorStatus {
    /// The count and the unit.
    pub(crate) fn limit(&self) -> Option<(u32, i32)> {
        self.current_limit
            .as_ref()
            .map(|limit| (limit.requests_per_unit, limit.unit))
    }

    #[track_caller]
    pub(crate) fn reset_seconds(&self) -> i64 {
        let reset = self.duration_until_reset.expect("a duration_until_reset");
        assert_eq!(reset.nanos, 0, "Envoy drops nanoseconds");
        reset.seconds
    }
}
