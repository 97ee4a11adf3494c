//! Whom an override is for, and the digests that name it. They are stored data.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use super::PAGES;
use crate::model::{Entry, ValueDigest};

/// Which values of one key an override covers. `V` is how a single value is held.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cover<V> {
    Value(V),
    /// With no host bits.
    Range(IpNet),
    Any,
}

impl<V> Cover<V> {
    pub(crate) fn value(&self) -> Option<&V> {
        if let Self::Value(value) = self {
            Some(value)
        } else {
            None
        }
    }

    pub(crate) fn map<W>(&self, convert: impl FnOnce(&V) -> W) -> Cover<W> {
        match self {
            Self::Value(value) => Cover::Value(convert(value)),
            Self::Range(range) => Cover::Range(*range),
            Self::Any => Cover::Any,
        }
    }
}

/// Subjects, by the digests of their values: under `--hash-values` the store holds nothing else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Coverage {
    pub domain: String,
    pub entries: Vec<(String, Cover<ValueDigest>)>,
}

impl Coverage {
    /// The id of a wide override. It starts with a length that no domain has, so it is never a
    /// subject's.
    pub(crate) fn id(&self) -> SubjectId {
        let mut hasher = Sha256::new_with_prefix(u32::MAX.to_be_bytes());
        add_text(&mut hasher, self.domain.as_bytes());
        for (key, cover) in &self.entries {
            add_text(&mut hasher, key.as_bytes());
            let text = match cover {
                Cover::Value(digest) => digest.to_string(),
                Cover::Range(range) => range.to_string(),
                Cover::Any => String::new(),
            };
            add_text(&mut hasher, text.as_bytes());
        }
        SubjectId(first_half(hasher))
    }
}

/// A subject's digest. It is cryptographic because clients choose their values, and must not be
/// able to pick one that shares another's override.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SubjectId(u128);

impl SubjectId {
    pub(crate) fn of(domain: &[u8], entries: &[Entry]) -> Self {
        let mut hasher = Sha256::new();
        for text in std::iter::once(domain).chain(
            entries
                .iter()
                .flat_map(|entry| [&entry.key[..], &entry.value]),
        ) {
            add_text(&mut hasher, text);
        }
        Self(first_half(hasher))
    }

    /// Pages are in the order of their ids.
    pub(crate) fn page(self) -> usize {
        (self.0 >> (u128::BITS - PAGES.ilog2())) as usize
    }
}

impl fmt::Display for SubjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for SubjectId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16)
            .ok()
            .filter(|_| text.len() == 32)
            .map(Self)
            .ok_or("must be 32 hex digits")
    }
}

/// With its length first, so that moving a boundary between two texts changes the digest.
fn add_text(hasher: &mut Sha256, text: &[u8]) {
    hasher.update((text.len() as u32).to_be_bytes());
    hasher.update(text);
}

fn first_half(hasher: Sha256) -> u128 {
    hasher.finalize()[..16]
        .iter()
        .fold(0, |half, byte| half << 8 | u128::from(*byte))
}
