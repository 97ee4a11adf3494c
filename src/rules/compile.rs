//! Specs into a `RuleSet`. Every check of meaning is here, so that all sources of rules get the same ones.

mod limits;
mod lint;
mod normalize;
mod on_deny;
mod selector;

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use hashbrown::HashMap;
use indexmap::IndexMap;

use super::normalize::Normalizer;
use super::spec::{DescriptorSpec, DomainSpec, Located};
use super::tree::{Level, Node};
use super::wording::quoted;
use super::{
    Domain, MAX_LEVELS, MAX_RULES, OnDeny, Place, Problem, Problems, Rule, RuleSet, Selector, Step,
};
use crate::model::{RateLimit, ValueDigest};
pub(crate) use limits::LimitDefaults;

/// A store's veto: why it cannot count a limit.
pub(crate) type LimitCheck = Arc<dyn Fn(&RateLimit) -> Result<(), String> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub defaults: LimitDefaults,
    pub check: Option<LimitCheck>,
}

#[derive(Debug, Default)]
pub(crate) struct Loaded {
    pub rules: RuleSet,
    pub warnings: Vec<Problem>,
}

impl Loaded {
    /// Gives the rules a digest of their sources' digests, whatever order those came in.
    pub(crate) fn read_from(mut self, sources: Vec<ValueDigest>) -> Self {
        let mut sources: Vec<_> = sources.iter().map(ValueDigest::to_string).collect();
        sources.sort_unstable();
        self.rules.digest = format!(
            "{:016x}",
            ValueDigest::of(sources.concat().as_bytes()).short()
        );
        self
    }
}

pub(crate) fn compile(domains: Vec<DomainSpec>, options: &Options) -> Result<Loaded, Problems> {
    compile_after(Problems::default(), domains, options)
}

/// Adds to the problems that reading the specs has found.
pub(super) fn compile_after(
    problems: Problems,
    specs: Vec<DomainSpec>,
    options: &Options,
) -> Result<Loaded, Problems> {
    let mut set = RuleSet {
        defaults: options.defaults,
        ..RuleSet::default()
    };
    let mut by_name: IndexMap<Box<[u8]>, Vec<DomainSpec>> = IndexMap::new();
    for spec in specs {
        by_name
            .entry(spec.name.as_bytes().into())
            .or_default()
            .push(spec);
    }
    let mut compiler = Compiler {
        options,
        problems,
        rules: Vec::new(),
        regex_bytes: 0,
        domain: Draft::default(),
    };
    set.domains = by_name
        .into_iter()
        .map(|(name, documents)| (name, compiler.domain(documents)))
        .collect();
    set.normalizes = set
        .domains
        .values()
        .any(|domain| !domain.normalizers.is_empty());
    set.rules = compiler.rules;
    if compiler.problems.has_errors() {
        return Err(compiler.problems);
    }
    Ok(Loaded {
        rules: set,
        warnings: compiler.problems.iter().cloned().collect(),
    })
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
    limit_names: HashSet<String>,
    replaced: Vec<Located<String>>,
    normalizers: HashMap<Box<[u8]>, Box<[Normalizer]>>,
}

/// A descriptor, with the `on_deny` of its document.
type InDocument = (DescriptorSpec, Option<Arc<OnDeny>>);

impl Compiler<'_> {
    /// From all the documents that name one domain.
    fn domain(&mut self, mut documents: Vec<DomainSpec>) -> Domain {
        let (mut descriptors, mut first_on_deny) = (Vec::new(), None);
        for document in &mut documents {
            let on_deny = document.on_deny.as_ref().map(|spec| self.on_deny(spec));
            descriptors.extend(
                document
                    .descriptors
                    .drain(..)
                    .map(|spec| (spec, on_deny.clone())),
            );
            first_on_deny = first_on_deny.or(on_deny);
        }
        if let Some(first) = documents.first() {
            if first.name.is_empty() {
                self.problems
                    .error(first.place.clone(), "`domain` is missing or empty");
            }
            self.domain.name = first.name.as_str().into();
        }
        let normalize: Vec<_> = documents
            .iter()
            .flat_map(|document| &document.normalize)
            .collect();
        self.gather_normalizers(&normalize);
        let top = self.level(descriptors);
        self.lint_names(&normalize);
        let Draft {
            name,
            nodes,
            normalizers,
            ..
        } = mem::take(&mut self.domain);
        Domain {
            name,
            top,
            nodes,
            normalizers,
            on_deny: first_on_deny,
        }
    }

    fn level(&mut self, descriptors: Vec<InDocument>) -> Level {
        let mut level = Level::default();
        let mut seen: HashMap<(String, Selector), Place> = HashMap::new();
        for (mut spec, on_deny) in descriptors {
            if self.rules.len() > MAX_RULES {
                break;
            }
            if self.domain.path.len() == MAX_LEVELS {
                self.problems.error(
                    spec.place,
                    format!("descriptors may have at most {MAX_LEVELS} levels"),
                );
                break;
            }
            let (step, matcher) = self.step(&spec);
            let step = Arc::new(step);
            let id = self.domain.nodes.len();
            if let Some(matcher) = matcher {
                match seen.insert(
                    (step.key.clone(), step.selector.clone()),
                    spec.place.clone(),
                ) {
                    Some(first) => {
                        self.problems.error(
                            spec.place.clone(),
                            format!("{} is already defined at {first}", quoted(step.to_string())),
                        );
                    }
                    None => matcher.add_to(
                        level.entry(step.key.as_bytes().into()).or_default(),
                        &step,
                        id,
                    ),
                }
            }
            self.domain.path.push(step.clone());
            let rule = self.rule(&mut spec, on_deny.as_ref());
            self.domain.nodes.push(Node {
                step,
                place: spec.place,
                rule,
                below: Level::default(),
            });
            let below = spec
                .descriptors
                .into_iter()
                .map(|spec| (spec, on_deny.clone()));
            self.domain.nodes[id].below = self.level(below.collect());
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

    fn rule(
        &mut self,
        spec: &mut DescriptorSpec,
        of_document: Option<&Arc<OnDeny>>,
    ) -> Option<usize> {
        let on_deny = spec.on_deny.as_ref().map(|own| self.on_deny(own));
        if spec.rate_limit.is_none() && spec.rate_limits.is_empty() {
            self.lint_unused_modes(spec);
            return None;
        }
        let id = self.rules.len();
        if id == MAX_RULES {
            self.problems.error(
                spec.place.clone(),
                format!("there may be at most {MAX_RULES} rules"),
            );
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
            on_deny: on_deny.or_else(|| of_document.cloned()),
            place: spec.place.clone(),
        };
        self.rules.push(rule);
        Some(id)
    }
}
