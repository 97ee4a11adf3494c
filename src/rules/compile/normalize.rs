//! A domain's `normalize`, gathered from all its documents, and what it does to the rules' own values.

use bytes::Bytes;
use hashbrown::HashMap;

use super::Compiler;
use crate::rules::normalize::{Normalizer, normal_form};
use crate::rules::spec::{DescriptorSpec, NormalizeSpec};
use crate::rules::wording::quoted;

impl Compiler<'_> {
    pub(super) fn gather_normalizers(&mut self, specs: &[&NormalizeSpec]) {
        let mut first_of: HashMap<&str, &NormalizeSpec> = HashMap::new();
        for &spec in specs {
            let first = *first_of.entry(&spec.key).or_insert(spec);
            if first.steps != spec.steps {
                let (key, here, there) = (
                    quoted(&spec.key),
                    Normalizer::listed(&spec.steps),
                    Normalizer::listed(&first.steps),
                );
                let message = format!(
                    "`normalize` has {here} for {key} here, but {there} at {}",
                    first.place
                );
                self.problems.error(spec.place.clone(), message);
            }
        }
        let in_use = first_of
            .into_iter()
            .filter(|(_, spec)| !spec.steps.is_empty());
        self.domain.normalizers = in_use
            .map(|(key, spec)| (key.as_bytes().into(), spec.steps[..].into()))
            .collect();
    }

    pub(super) fn normalizers_of(&self, key: &str) -> &[Normalizer] {
        self.domain
            .normalizers
            .get(key.as_bytes())
            .map_or(&[], |steps| steps)
    }

    /// The descriptor's `value` as requests will spell it. `None` if it has none.
    pub(super) fn normal_value(&mut self, spec: &DescriptorSpec) -> Option<String> {
        let steps = self.normalizers_of(&spec.key);
        if steps.is_empty() || spec.value.is_empty() {
            return Some(spec.value.clone()).filter(|value| !value.is_empty());
        }
        let drops_query = steps.contains(&Normalizer::Path) && spec.value.contains(['?', '#']);
        let normal = String::from_utf8_lossy(&normal_form(steps, &Bytes::from(spec.value.clone())))
            .into_owned();
        if normal.is_empty() {
            let message = format!(
                "`normalize` leaves nothing of the value {}",
                quoted(&spec.value)
            );
            self.problems.error(spec.place.clone(), message);
        } else if drops_query {
            let message = format!(
                "`normalize` drops the query, so {} means {}",
                quoted(&spec.value),
                quoted(&normal)
            );
            self.problems.warn(spec.place.clone(), message);
        }
        Some(normal)
    }
}
