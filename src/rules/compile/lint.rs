//! Warnings about things that can never take effect. Each is certain: a doubtful case gets no warning.

use super::Compiler;
use crate::rules::spec::DescriptorSpec;
use crate::rules::tree::Patterned;
use crate::rules::wording::{quoted, suggestion};

/// Suggestions compare every missing name with this many of the known ones, for this many missing names.
const MAX_COMPARED: usize = 100;

impl Compiler<'_> {
    pub(super) fn lint_replaces(&mut self) {
        // After an error, the named rule may be one that was left out.
        if self.problems.has_errors() {
            return;
        }
        let names = &self.domain.limit_names;
        for (count, replaced) in self.domain.replaced.iter().filter(|name| !names.contains(&name.value)).enumerate() {
            let known = names.iter().take(if count < MAX_COMPARED { MAX_COMPARED } else { 0 });
            let typed = String::from_utf8_lossy(&replaced.value);
            let hint = suggestion(&typed, known.filter_map(|name| str::from_utf8(name).ok()));
            let message =
                format!("`replaces` names {}, but no limit of this domain has that name{hint}", quoted(&*typed));
            self.problems.warn(replaced.place.clone(), message);
        }
    }

    /// `any` is the node of the bare key.
    pub(super) fn lint_hidden(&mut self, Patterned { wildcards, networks, regexes }: &Patterned, any: Option<usize>) {
        let mut hidden = Vec::new();
        hidden.extend(wildcards.iter().map(|(pattern, node)| (node, wildcards.covering(&pattern.outline()))));
        let catch_all = wildcards.covering(b"*");
        hidden.extend(networks.nodes().map(|node| (node, catch_all)));
        for (pattern, node) in regexes.iter() {
            let outline = pattern.outline();
            hidden.push((node, wildcards.covering(&outline).or(regexes.covering(&outline).filter(|&by| by < node))));
        }
        hidden.extend(any.map(|node| (node, catch_all.or_else(|| regexes.covering(b"*")))));
        for (node, by) in hidden {
            let Some(by) = by.filter(|&by| by != node) else { continue };
            let (node, by) = (&self.domain.nodes[node], &self.domain.nodes[by]);
            let (step, winner) = (quoted(node.step.to_string()), quoted(by.step.to_string()));
            let message =
                format!("{step} is hidden: {winner} at {} is tried first and matches all its values", by.place);
            self.problems.warn(node.place.clone(), message);
        }
    }

    /// For a descriptor with no limit.
    pub(super) fn lint_unused_modes(&mut self, spec: &DescriptorSpec) {
        if self.problems.has_errors() {
            return;
        }
        let modes =
            [("shadow_mode", spec.shadow_mode), ("quota_mode", spec.quota_mode), ("on_deny", spec.on_deny.is_some())];
        for (field, set) in modes {
            if set {
                let message =
                    format!("`{field}` does nothing without a limit beside it; nested descriptors do not inherit it");
                self.problems.warn(spec.place.clone(), message);
            }
        }
    }
}
