//! Patterns in file order, of which the first that matches wins.
//!
//! A long list files each pattern under the rarest text that it requires. One pass over a value then names the
//! few patterns worth trying, and none is tried twice.

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use smallvec::{SmallVec, smallvec};

use super::pattern::Pattern;

/// Up to here, trying each pattern is faster than an index.
const SHORT_LIST: usize = 8;

#[derive(Debug, Default)]
pub(super) struct PatternList {
    /// Each with its node.
    patterns: Vec<(Pattern, usize)>,
    index: Option<Box<Index>>,
}

#[derive(Debug)]
struct Index {
    literals: AhoCorasick,
    /// For each literal, the positions of its patterns, ascending.
    filed: Vec<Vec<usize>>,
    /// The positions of the patterns that require no text.
    unfiled: Vec<usize>,
}

impl PatternList {
    pub(super) fn push(&mut self, pattern: Pattern, node: usize) {
        self.patterns.push((pattern, node));
    }

    /// Call it after the last `push`.
    pub(super) fn build_index(&mut self) {
        if self.patterns.len() <= SHORT_LIST {
            return;
        }
        let mut uses: HashMap<&[u8], usize> = HashMap::new();
        for literal in self.patterns.iter().flat_map(|(pattern, _)| pattern.literals()) {
            *uses.entry(literal).or_default() += 1;
        }
        let mut groups: HashMap<&[u8], Vec<usize>> = HashMap::new();
        let mut unfiled = Vec::new();
        for (position, (pattern, _)) in self.patterns.iter().enumerate() {
            match pattern.literals().min_by_key(|literal| (uses.get(literal), usize::MAX - literal.len())) {
                Some(literal) => groups.entry(literal).or_default().push(position),
                None => unfiled.push(position),
            }
        }
        let (literals, filed): (Vec<_>, Vec<_>) = groups.into_iter().unzip();
        // Without an index the answers are the same, only slower.
        let literals = AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(literals).ok();
        self.index = literals.map(|literals| Box::new(Index { literals, filed, unfiled }));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Pattern, usize)> {
        self.patterns.iter().map(|(pattern, node)| (pattern, *node))
    }

    pub(super) fn find(&self, value: &[u8]) -> Option<usize> {
        self.first(value, Pattern::matches)
    }

    /// The node of the first pattern that surely matches everything that the wildcard `outline` does.
    pub(super) fn covering(&self, outline: &[u8]) -> Option<usize> {
        self.first(outline, Pattern::covers)
    }

    fn first(&self, text: &[u8], test: impl Fn(&Pattern, &[u8]) -> bool) -> Option<usize> {
        let Some(index) = &self.index else {
            return self.iter().find(|(pattern, _)| test(pattern, text)).map(|(_, node)| node);
        };
        let improve = |best: usize, positions: &[usize]| {
            let mut earlier = positions.iter().copied().take_while(|&position| position < best);
            earlier.find(|&position| test(&self.patterns[position].0, text)).unwrap_or(best)
        };
        // One bit for each literal; on the stack for up to 4,096.
        let mut seen: SmallVec<[u64; 64]> = smallvec![0; index.filed.len().div_ceil(64)];
        let mut best = usize::MAX;
        for literal in index.literals.find_overlapping_iter(text).map(|found| found.pattern().as_usize()) {
            let (word, bit) = (&mut seen[literal / 64], 1 << (literal % 64));
            if *word & bit == 0 {
                *word |= bit;
                best = improve(best, &index.filed[literal]);
            }
        }
        self.patterns.get(improve(best, &index.unfiled)).map(|(_, node)| *node)
    }
}
