//! The subjects that an operator names: one, or with `cidr` and `any` many.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http_api::subject::{ApiError, Query, Subject, TextEntry};
use crate::overrides::storage::{Covers, id_of};
use crate::overrides::{Cover, SubjectId};
use crate::rules::{Rule, RuleSet, Values, parse_network};

/// Every replica keeps every override in memory.
const MAX_SUBJECT_BYTES: usize = 8192;
/// As deep as a rule can be.
const MAX_ENTRIES: usize = 24;

/// Each entry has a `key`, and one of `value`, `cidr` and `any`.
#[derive(Clone, Default, Deserialize, Serialize, ToSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with `key`, and `value`, `cidr` or `any`"
)]
pub(crate) struct CoverEntry {
    key: String,
    /// Exactly this value.
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    /// Every address of this range, such as `203.0.113.0/24`.
    #[serde(skip_serializing_if = "Option::is_none")]
    cidr: Option<String>,
    /// `true` for every value.
    #[serde(skip_serializing_if = "Option::is_none")]
    any: Option<bool>,
}

impl CoverEntry {
    pub(crate) fn all_of(entries: &Covers) -> Vec<Self> {
        let entry = |(key, cover): &(String, Cover<String>)| Self {
            key: key.clone(),
            value: cover.value().cloned(),
            cidr: if let Cover::Range(range) = cover {
                Some(range.to_string())
            } else {
                None
            },
            any: (*cover == Cover::Any).then_some(true),
        };
        entries.iter().map(entry).collect()
    }

    fn cover(self, index: usize) -> Result<Cover<String>, ApiError> {
        let problem = |field: &str, complaint: &str| {
            ApiError::field(format!("entries[{index}]{field}"), complaint)
        };
        match (self.value, self.cidr, self.any.filter(|&any| any)) {
            (Some(value), None, None) => Ok(Cover::Value(value)),
            (None, None, Some(_)) => Ok(Cover::Any),
            (None, Some(text), None) => match parse_network(text.trim()) {
                Some(range) if range == range.trunc() => Ok(Cover::Range(range)),
                Some(range) => Err(problem(
                    ".cidr",
                    &format!("has host bits set; did you mean `{}`?", range.trunc()),
                )),
                None => Err(problem(
                    ".cidr",
                    "must be a range of addresses, such as `203.0.113.0/24`",
                )),
            },
            _ => Err(problem(
                "",
                "must have exactly one of `value`, `cidr` and `\"any\": true`",
            )),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Covered {
    pub domain: String,
    pub entries: Covers,
}

impl Covered {
    /// From the fields of both forms of a subject, of which a caller must give exactly one.
    pub(crate) fn from_fields(
        domain: Option<String>,
        entries: Option<Vec<CoverEntry>>,
        client_id: Option<String>,
        endpoint: Option<String>,
    ) -> Result<Self, ApiError> {
        let keyed = |each: &CoverEntry| TextEntry {
            key: each.key.clone(),
            value: String::new(),
        };
        let keys = entries
            .as_ref()
            .map(|entries| entries.iter().map(keyed).collect());
        let mut covered = Self::from(&Subject::from_fields(domain, keys, client_id, endpoint)?);
        for (index, entry) in entries.into_iter().flatten().enumerate() {
            covered.entries[index].1 = entry.cover(index)?;
        }
        Ok(covered)
    }

    /// The subjects that a query names, if it names any. Each `key` has a `value`, `cidr` or `any`,
    /// in order.
    pub(crate) fn take_from(query: &mut Query) -> Result<Option<Self>, ApiError> {
        let domain = query.take("domain")?;
        let client_id = query.take("client_id")?;
        let endpoint = query.take("endpoint")?;
        let keys = query.take_each(&["key"]);
        let covers = query.take_each(&["value", "cidr", "any"]);
        if keys.len() != covers.len() {
            return Err(ApiError::field(
                "value",
                "must be given once for each `key`, or else `cidr` or `any`",
            ));
        } else if keys.is_empty() && client_id.is_none() && domain.is_some() {
            return Err(ApiError::field(
                "key",
                "is missing; give `key` and `value` for each entry",
            ));
        } else if keys.is_empty() && client_id.is_none() && endpoint.is_none() {
            return Ok(None);
        }
        let entries = keys
            .into_iter()
            .zip(covers)
            .map(|((_, key), (name, text))| match name.as_str() {
                "value" => CoverEntry {
                    key,
                    value: Some(text),
                    ..CoverEntry::default()
                },
                "cidr" => CoverEntry {
                    key,
                    cidr: Some(text),
                    ..CoverEntry::default()
                },
                _ => CoverEntry {
                    key,
                    any: text.parse().ok(),
                    ..CoverEntry::default()
                },
            });
        let entries = Some(entries.collect::<Vec<_>>()).filter(|entries| !entries.is_empty());
        Self::from_fields(domain, entries, client_id, endpoint).map(Some)
    }

    /// Refuses what is too large for an override.
    pub(crate) fn check_size(&self) -> Result<(), ApiError> {
        let texts = self
            .entries
            .iter()
            .map(|(key, cover)| key.len() + cover.value().map_or(0, String::len));
        if self.domain.len() + texts.sum::<usize>() > MAX_SUBJECT_BYTES
            || self.entries.len() > MAX_ENTRIES
        {
            let complaint = format!(
                "of an override are at most {MAX_ENTRIES}, with {MAX_SUBJECT_BYTES} bytes in all"
            );
            return Err(ApiError::field("entries", complaint));
        }
        Ok(())
    }

    pub(crate) fn id(&self) -> SubjectId {
        id_of(&self.domain, &self.entries)
    }

    /// The subject, if there is just one.
    pub(crate) fn only_subject(&self) -> Option<Subject> {
        self.entries
            .iter()
            .all(|(_, cover)| cover.value().is_some())
            .then(|| self.example())
    }

    /// One of the subjects, as far as it can be written: a range stands as its own text, and "any"
    /// as an empty value.
    pub(crate) fn example(&self) -> Subject {
        let entries = self.entries.iter().map(|(key, cover)| match cover {
            Cover::Value(value) => TextEntry {
                key: key.clone(),
                value: value.clone(),
            },
            Cover::Range(range) => TextEntry {
                key: key.clone(),
                value: range.to_string(),
            },
            Cover::Any => TextEntry {
                key: key.clone(),
                value: String::new(),
            },
        });
        Subject::new(self.domain.clone(), entries.collect())
    }

    /// Gives each value the one spelling that calls are matched by, and finds the rules that the
    /// subjects reach. For many subjects, it takes time in proportion to the rules.
    pub(crate) fn resolve<'r>(&mut self, set: &'r RuleSet) -> Vec<&'r Rule> {
        let Some(domain) = set.domain(self.domain.as_bytes()) else {
            return Vec::new();
        };
        let example = domain
            .normalize(&self.example().descriptor_entries())
            .into_owned();
        let values = self
            .entries
            .iter()
            .zip(&example)
            .map(|((_, cover), entry)| match cover {
                Cover::Value(_) => (&entry.key[..], Values::One(&entry.value)),
                Cover::Range(range) => (&entry.key[..], Values::Range(*range)),
                Cover::Any => (&entry.key[..], Values::All),
            });
        let rules: Vec<_> = domain
            .reached_by(&values.collect::<Vec<_>>())
            .iter()
            .map(|&id| &set.rules()[id])
            .collect();
        let example = rules
            .first()
            .map_or_else(|| example[..].into(), |rule| rule.canonical(&example));
        for ((_, cover), entry) in self.entries.iter_mut().zip(example.iter()) {
            *cover = cover.map(|_| String::from_utf8_lossy(&entry.value).into_owned());
        }
        rules
    }
}

impl From<&Subject> for Covered {
    fn from(subject: &Subject) -> Self {
        let entries = subject
            .entries
            .iter()
            .map(|entry| (entry.key.clone(), Cover::Value(entry.value.clone())));
        Self {
            domain: subject.domain.clone(),
            entries: entries.collect(),
        }
    }
}
