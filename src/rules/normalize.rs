//! `normalize`: the steps that turn each spelling of a value into one.
//!
//! Any bytes have a normal form, found in linear time, and a normal form stays as it is when normalised again.

use std::borrow::Cow;
use std::fmt::Write;

use bytes::Bytes;
use percent_encoding::percent_decode;
use unicase::UniCase;

use super::fields::Choice;
use super::{Domain, RuleSet, address};
use crate::model::{Entry, Request};

/// A later step can uncover work for an earlier one: `[lowercase, path]` turns `%41` into `A`. So the list is run
/// until it changes nothing, which no list takes this often to do.
const MAX_PASSES: usize = 5;

/// One step of a key's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Normalizer {
    Trim,
    Lowercase,
    Path,
    Address,
}

impl Choice for Normalizer {
    fn choices() -> impl IntoIterator<Item = (&'static str, Self)> {
        [
            ("trim", Self::Trim),
            ("lowercase", Self::Lowercase),
            ("path", Self::Path),
            ("address", Self::Address),
        ]
    }
}

impl RuleSet {
    /// The request as the rest of the decision path sees it. It is copied only if a value changes, or it has a hold.
    pub(crate) fn normalize<'r>(&self, request: &'r Request) -> Cow<'r, Request> {
        let mut normal = Cow::Borrowed(request);
        self.take_off_holds(&mut normal);
        let Some(domain) = self
            .normalizes
            .then(|| self.domain(&request.domain))
            .flatten()
        else {
            return normal;
        };
        for index in 0..normal.descriptors.len() {
            if let Cow::Owned(entries) = domain.normalize(&normal.descriptors[index].entries) {
                let changed = &mut normal.to_mut().descriptors[index];
                changed.sent = Some(std::mem::replace(&mut changed.entries, entries).into());
            }
        }
        normal
    }

    /// The one spelling of a subject: normalised, and with the canonical text of each address that its rule reads.
    pub(crate) fn subject(&self, domain: &[u8], entries: &[Entry]) -> Vec<Entry> {
        let Some(domain) = self.domain(domain) else {
            return entries.to_vec();
        };
        let entries = domain.normalize(entries);
        domain.find(&entries).map_or_else(
            || entries.to_vec(),
            |id| self.rules[id].canonical(&entries).into_owned(),
        )
    }
}

impl Domain {
    pub(crate) fn normalize<'e>(&self, entries: &'e [Entry]) -> Cow<'e, [Entry]> {
        let mut normal = Cow::Borrowed(entries);
        for (index, entry) in entries.iter().enumerate() {
            let Some(steps) = self.normalizers.get(&entry.key[..]) else {
                continue;
            };
            let value = normal_form(steps, &entry.value);
            if value != entry.value {
                normal.to_mut()[index].value = value;
            }
        }
        normal
    }
}

pub(super) fn normal_form(steps: &[Normalizer], value: &Bytes) -> Bytes {
    let mut value = value.clone();
    for _ in 0..MAX_PASSES {
        let next = steps
            .iter()
            .fold(value.clone(), |value, step| step.apply(value));
        if next == value {
            break;
        }
        value = next;
    }
    value
}

impl Normalizer {
    /// `[trim, lowercase]`
    pub(super) fn listed(steps: &[Self]) -> String {
        format!(
            "[{}]",
            steps
                .iter()
                .map(|step| step.word())
                .collect::<Vec<_>>()
                .join(", ")
        )
    }

    fn apply(self, value: Bytes) -> Bytes {
        match self {
            Self::Trim => value.slice_ref(trim(&value)),
            Self::Lowercase
                if value
                    .iter()
                    .all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) =>
            {
                value
            }
            Self::Lowercase => fold_case(&value).into(),
            Self::Path => path(&value).into(),
            Self::Address => address::canonical_address(&value).map_or(value, Bytes::from),
        }
    }
}

/// Drops Unicode's white space, whether or not the bytes between are UTF-8.
fn trim(value: &[u8]) -> &[u8] {
    let first = value.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let value = &value[first.len() - first.trim_start().len()..];
    let last = value
        .utf8_chunks()
        .last()
        .filter(|chunk| chunk.invalid().is_empty())
        .map_or("", |chunk| chunk.valid());
    &value[..value.len() - (last.len() - last.trim_end().len())]
}

fn fold_case(value: &[u8]) -> Vec<u8> {
    let mut folded = Vec::with_capacity(value.len());
    for chunk in value.utf8_chunks() {
        folded.extend(UniCase::new(chunk.valid()).to_folded_case().bytes());
        folded.extend(chunk.invalid());
    }
    folded
}

/// `/a//b/../%63/?x=1` becomes `/a/c`.
fn path(value: &[u8]) -> String {
    let value = trim(value);
    let value = &value[..memchr::memchr2(b'?', b'#', value).unwrap_or(value.len())];
    let mut path = String::with_capacity(value.len() + 1);
    for segment in value.split(|&byte| byte == b'/') {
        match &*Cow::from(percent_decode(segment)) {
            b"" | b"." => {}
            b".." => path.truncate(path.rfind('/').unwrap_or(0)),
            segment => push_segment(&mut path, segment),
        }
    }
    match (value.starts_with(b"/"), path.is_empty()) {
        (true, true) => path.push('/'),
        (false, false) => _ = path.remove(0),
        _ => {}
    }
    path
}

/// An escape is needed for what would end the segment, start another escape, or not be visible text.
fn push_segment(path: &mut String, decoded: &[u8]) {
    // Writing to a `String` cannot fail.
    let escape = |path: &mut String, bytes: &[u8]| {
        bytes
            .iter()
            .for_each(|byte| _ = write!(path, "%{byte:02X}"))
    };
    path.push('/');
    for chunk in decoded.utf8_chunks() {
        for character in chunk.valid().chars() {
            if matches!(character, '/' | '?' | '#' | '%')
                || character.is_control()
                || character.is_whitespace()
            {
                escape(path, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                path.push(character);
            }
        }
        escape(path, chunk.invalid());
    }
}
