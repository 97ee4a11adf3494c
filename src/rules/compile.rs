//! Specs into a `RuleSet`. Every check of meaning is here, so that all sources of rules get the same ones.

mod limits;
mod lint;
mod selector;

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use hashbrown::HashMap;

use super::spec::{DescriptorSpec, DomainSpec, Located};
use super::tree::{Level, Node};
use super::wording::quoted;
use super::{Domain, MAX_LEVELS, MAX_RULES, Place, Problem, Problems, Rule, RuleSet, Selector, Step};
use crate::model::RateLimit;

/// A store's veto: why it cannot count a limit.
pub(crate) type LimitCheck = Arc<dyn Fn(&RateLimit) -> Result<(), String> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Options {
    /// Whether a `fixed_window` month with no `align` follows the calendar.
    pub calendar_months: bool,
    pub check: Option<LimitCheck>,
}

#[derive(Debug, Default)]
pub(crate) struct Loaded {
    pub rules: RuleSet,
    pub warnings: Vec<Problem>,
}

pub(crate) fn compile(domains: Vec<DomainSpec>, options: &Options) -> Result<Loaded, Problems> {
    compile_after(Problems::default(), domains, options)
}

/// Adds to the problems that reading the specs has found.
pub(super) fn compile_after(problems: Problems, specs: Vec<DomainSpec>, options: &Options) -> Result<Loaded, Problems> {
    let mut set = RuleSet::default();
    let mut merged: Vec<DomainSpec> = Vec::new();
    for spec in specs {
        let index = *set.by_name.entry(spec.name.as_bytes().into()).or_insert(merged.len());
        match merged.get_mut(index) {
            Some(first) => first.descriptors.extend(spec.descriptors),
            None => merged.push(spec),
        }
    }
    let mut compiler = Compiler { options, problems, rules: Vec::new(), regex_bytes: 0, domain: Draft::default() };
    set.domains = merged.into_iter().map(|spec| compiler.domain(spec)).collect();
    set.rules = compiler.rules;
    if compiler.problems.has_errors() {
        return Err(compiler.problems);
    }
    Ok(Loaded { rules: set, warnings: compiler.problems.iter().cloned().collect() })
}

struct Compiler<'o> {
    options: &'o Options,
    problems: Problems,
    rules: Vec<Rule>,
    /// The size of all regular expressions so far, compiled.
    regex_bytes: usize,
    domain: Draft,
}

/// The domain being compiled.
#[derive(Default)]
struct Draft {
    name: Arc<str>,
    nodes: Vec<Node>,
    /// The steps down to the level being compiled.
    path: Vec<Arc<Step>>,
    limit_names: HashSet<Bytes>,
    replaced: Vec<Located<Bytes>>,
}

impl Compiler<'_> {
    fn domain(&mut self, spec: DomainSpec) -> Domain {
        if spec.name.is_empty() {
            self.problems.error(spec.place, "`domain` is missing or empty");
        }
        self.domain.name = spec.name.into();
        let top = self.level(spec.descriptors);
        self.lint_replaces();
        let Draft { name, nodes, .. } = mem::take(&mut self.domain);
        Domain { name, top, nodes }
    }

    fn level(&mut self, descriptors: Vec<DescriptorSpec>) -> Level {
        let mut level = Level::default();
        let mut seen: HashMap<(String, Selector), Place> = HashMap::new();
        for mut spec in descriptors {
            if self.rules.len() > MAX_RULES {
                break;
            }
            if self.domain.path.len() == MAX_LEVELS {
                self.problems.error(spec.place, format!("descriptors may have at most {MAX_LEVELS} levels"));
                break;
            }
            let (step, matcher) = self.step(&spec);
            let step = Arc::new(step);
            let id = self.domain.nodes.len();
            if let Some(matcher) = matcher {
                match seen.insert((step.key.clone(), step.selector.clone()), spec.place.clone()) {
                    Some(first) => {
                        self.problems.error(
                            spec.place.clone(),
                            format!("{} is already defined at {first}", quoted(step.to_string())),
                        );
                    }
                    None => matcher.add_to(level.entry(step.key.as_bytes().into()).or_default(), &step, id),
                }
            }
            self.domain.path.push(step.clone());
            let rule = self.rule(&mut spec);
            self.domain.nodes.push(Node { step, place: spec.place, rule, below: Level::default() });
            self.domain.nodes[id].below = self.level(spec.descriptors);
            self.domain.path.pop();
        }
        for branches in level.values_mut() {
            if let Some(patterned) = &mut branches.patterned {
                patterned.wildcards.build_index();
                patterned.regexes.build_index();
                self.lint_hidden(patterned, branches.any);
            }
        }
        level
    }

    fn rule(&mut self, spec: &mut DescriptorSpec) -> Option<usize> {
        if spec.rate_limit.is_none() && spec.rate_limits.is_empty() {
            self.lint_unused_modes(spec);
            return None;
        }
        let id = self.rules.len();
        if id == MAX_RULES {
            self.problems.error(spec.place.clone(), format!("there may be at most {MAX_RULES} rules"));
        }
        let rule = Rule {
            id,
            domain: self.domain.name.clone(),
            path: self.domain.path.clone(),
            limits: self.limits(spec),
            listed: spec.rate_limit.is_none(),
            replaces: self.replaces(spec),
            shadow_mode: spec.shadow_mode,
            quota_mode: spec.quota_mode,
            detailed_metric: spec.detailed_metric,
            metadata: spec.metadata.take(),
            place: spec.place.clone(),
        };
        self.rules.push(rule);
        Some(id)
    }
}
