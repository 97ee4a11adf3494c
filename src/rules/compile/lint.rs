//! Warnings about things that can never take effect. Each is certain: a doubtful case gets no warning.

use std::collections::HashSet;

use super::Compiler;
use crate::rules::spec::{DescriptorSpec, NormalizeSpec};
use crate::rules::tree::Patterned;
use crate::rules::wording::{quoted, suggestion};
use crate::rules::{Place, Problems};

/// Suggestions compare every missing name with this many of the known ones, for this many missing names.
const MAX_COMPARED: usize = 100;

impl Compiler<'_> {
    pub(super) fn lint_names(&mut self, normalize: &[&NormalizeSpec]) {
        // After an error, the named rule or key may be one that was left out.
        if self.problems.has_errors() {
            return;
        }
        let names = self.domain.limit_names.iter().map(String::as_str).collect();
        let replaced = self
            .domain
            .replaced
            .iter()
            .map(|name| (&name.place, &*name.value));
        warn_of_unknown(
            &mut self.problems,
            "replaces",
            replaced,
            &names,
            "no limit of this domain has that name",
        );
        let keys = self
            .domain
            .nodes
            .iter()
            .map(|node| &*node.step.key)
            .collect();
        let listed = normalize.iter().map(|spec| (&spec.place, &*spec.key));
        warn_of_unknown(
            &mut self.problems,
            "normalize",
            listed,
            &keys,
            "no descriptor of this domain has that key",
        );
    }

    /// `any` is the node of the bare key.
    pub(super) fn lint_hidden(
        &mut self,
        Patterned {
            wildcards,
            networks,
            regexes,
        }: &Patterned,
        any: Option<usize>,
    ) {
        let mut hidden = Vec::new();
        hidden.extend(
            wildcards
                .iter()
                .map(|(pattern, node)| (node, wildcards.covering(&pattern.outline()))),
        );
        let catch_all = wildcards.covering(b"*");
        hidden.extend(networks.nodes().map(|node| (node, catch_all)));
        for (pattern, node) in regexes.iter() {
            let outline = pattern.outline();
            hidden.push((
                node,
                wildcards
                    .covering(&outline)
                    .or(regexes.covering(&outline).filter(|&by| by < node)),
            ));
        }
        hidden.extend(any.map(|node| (node, catch_all.or_else(|| regexes.covering(b"*")))));
        for (node, by) in hidden {
            let Some(by) = by.filter(|&by| by != node) else {
                continue;
            };
            let (node, by) = (&self.domain.nodes[node], &self.domain.nodes[by]);
            let (step, winner) = (quoted(node.step.to_string()), quoted(by.step.to_string()));
            let message = format!(
                "{step} is hidden: {winner} at {} is tried first and matches all its values",
                by.place
            );
            self.problems.warn(node.place.clone(), message);
        }
    }

    /// For a descriptor with no limit.
    pub(super) fn lint_unused_modes(&mut self, spec: &DescriptorSpec) {
        if self.problems.has_errors() {
            return;
        }
        let modes = [
            ("shadow_mode", spec.shadow_mode),
            ("quota_mode", spec.quota_mode),
            ("on_deny", spec.on_deny.is_some()),
        ];
        for (field, set) in modes {
            if set {
                let message = format!(
                    "`{field}` does nothing without a limit beside it; nested descriptors do not inherit it"
                );
                self.problems.warn(spec.place.clone(), message);
            }
        }
    }
}

fn warn_of_unknown<'a>(
    problems: &mut Problems,
    field: &str,
    named: impl Iterator<Item = (&'a Place, &'a str)>,
    known: &HashSet<&str>,
    lack: &str,
) {
    for (count, (place, name)) in named.filter(|(_, name)| !known.contains(name)).enumerate() {
        let hint = suggestion(
            name,
            known.iter().copied().take(if count < MAX_COMPARED {
                MAX_COMPARED
            } else {
                0
            }),
        );
        problems.warn(
            place.clone(),
            format!("`{field}` names {}, but {lack}{hint}", quoted(name)),
        );
    }
}
