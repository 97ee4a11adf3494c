//! The rules that a whole set of descriptors can reach. Operators ask this; calls never do.

use ipnet::IpNet;

use super::tree::Branches;
use super::{Domain, client_network};

/// Bounds the work for one digest, which may stand for a match of any pattern.
const MAX_GUESSES: usize = 64;

/// The values that one entry may have.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    /// Normalised.
    One(&'a [u8]),
    Range(IpNet),
    All,
    /// One that is not known, except that no rule spells it out.
    Unknown,
    /// Those that share a counter under the pattern with this text.
    Sharing(&'a str),
}

impl Domain {
    /// The ids of the rules. `Range` and `All` take time in proportion to the rules.
    pub(crate) fn reached_by(&self, entries: &[(&[u8], Values)]) -> Vec<usize> {
        let mut reached = vec![(&self.top, None)];
        for &(key, values) in entries {
            let nodes = reached
                .iter()
                .filter_map(|(level, _)| level.get(key))
                .flat_map(|each| self.take(each, values));
            reached = nodes
                .map(|node| (&self.nodes[node].below, self.nodes[node].rule))
                .collect();
        }
        reached.into_iter().filter_map(|(_, rule)| rule).collect()
    }

    /// The nodes that take some of the values, with the one that takes most first.
    fn take(&self, branches: &Branches, values: Values) -> Vec<usize> {
        let text = |node: usize| self.nodes[node].step.selector.text();
        let patterned = branches.patterned.iter();
        let regexes = patterned
            .clone()
            .flat_map(|each| each.regexes.iter().map(|(_, node)| node));
        match values {
            Values::One(value) => Vec::from_iter(branches.find(value)),
            Values::All => branches
                .any
                .into_iter()
                .chain(without(branches.nodes(), branches.any))
                .collect(),
            Values::Range(range) => {
                let whole = branches.find(range.to_string().as_bytes());
                let inside = |&node: &usize| {
                    client_network(text(node).as_bytes()).is_some_and(|it| range.contains(&it))
                };
                whole
                    .into_iter()
                    .chain(without(branches.nodes(), whole).filter(inside))
                    .collect()
            }
            Values::Unknown => {
                let others = patterned.flat_map(|each| {
                    each.wildcards
                        .iter()
                        .map(|(_, node)| node)
                        .chain(each.networks.nodes())
                });
                branches
                    .any
                    .into_iter()
                    .chain(others)
                    .chain(regexes)
                    .take(MAX_GUESSES)
                    .collect()
            }
            Values::Sharing(pattern) => {
                let mut nodes = branches
                    .find(pattern.as_bytes())
                    .into_iter()
                    .chain(branches.any)
                    .chain(regexes);
                Vec::from_iter(
                    nodes.find(|&node| {
                        self.nodes[node].step.share_threshold && text(node) == pattern
                    }),
                )
            }
        }
    }
}

fn without(nodes: Vec<usize>, left_out: Option<usize>) -> impl Iterator<Item = usize> {
    nodes
        .into_iter()
        .filter(move |&node| Some(node) != left_out)
}
