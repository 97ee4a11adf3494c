//! Patterns in file order, of which the first that matches wins.
//!
//! A long list files each pattern under the rarest text that it requires. One pass over a value then names the
//! few patterns worth trying, and none is tried twice.

use std::collections::{BTreeMap, HashMap};

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use super::pattern::Pattern;

/// Up to here, trying each pattern is faster than an index.
const SHORT_LIST: usize = 8;
/// These two bound an automaton, whose building takes quadratic time at worst.
const LITERALS_PER_INDEX: usize = 4096;
const LITERAL_BYTES: usize = 32;

#[derive(Debug, Default)]
pub(super) struct PatternList {
    /// Each with its node.
    patterns: Vec<(Pattern, usize)>,
    indexes: Vec<Index>,
    /// The positions of the patterns that are in no index, ascending.
    unfiled: Vec<usize>,
}

#[derive(Debug)]
struct Index {
    literals: AhoCorasick,
    /// For each literal, the positions of its patterns, ascending.
    filed: Vec<Vec<usize>>,
}

impl PatternList {
    pub(super) fn push(&mut self, pattern: Pattern, node: usize) {
        self.unfiled.push(self.patterns.len());
        self.patterns.push((pattern, node));
    }

    /// Call it after the last `push`.
    pub(super) fn build_index(&mut self) {
        if self.patterns.len() <= SHORT_LIST {
            return;
        }
        let mut uses: HashMap<&[u8], usize> = HashMap::new();
        for literal in self
            .patterns
            .iter()
            .flat_map(|(pattern, _)| literals(pattern))
        {
            *uses.entry(literal).or_default() += 1;
        }
        let mut groups: BTreeMap<&[u8], Vec<usize>> = BTreeMap::new();
        self.unfiled.clear();
        for (position, (pattern, _)) in self.patterns.iter().enumerate() {
            match literals(pattern)
                .min_by_key(|literal| (uses.get(literal), LITERAL_BYTES - literal.len()))
            {
                Some(literal) => groups.entry(literal).or_default().push(position),
                None => self.unfiled.push(position),
            }
        }
        for part in Vec::from_iter(groups).chunks(LITERALS_PER_INDEX) {
            let (literals, filed): (Vec<_>, Vec<_>) = part.iter().cloned().unzip();
            match AhoCorasick::builder()
                .kind(Some(AhoCorasickKind::ContiguousNFA))
                .ascii_case_insensitive(true)
                .build(literals)
            {
                Ok(literals) => self.indexes.push(Index { literals, filed }),
                Err(_) => self.unfiled.extend(filed.concat()),
            }
        }
        self.unfiled.sort_unstable();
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
        let improve = |best: usize, positions: &[usize]| {
            let mut earlier = positions
                .iter()
                .copied()
                .take_while(|&position| position < best);
            earlier
                .find(|&position| test(&self.patterns[position].0, text))
                .unwrap_or(best)
        };
        let mut best = usize::MAX;
        for index in &self.indexes {
            let mut seen = [0_u64; LITERALS_PER_INDEX / 64];
            for literal in index
                .literals
                .find_overlapping_iter(text)
                .map(|found| found.pattern().as_usize())
            {
                let (word, bit) = (&mut seen[literal / 64], 1 << (literal % 64));
                if *word & bit == 0 {
                    *word |= bit;
                    best = improve(best, &index.filed[literal]);
                }
            }
        }
        self.patterns
            .get(improve(best, &self.unfiled))
            .map(|(_, node)| *node)
    }
}

fn literals(pattern: &Pattern) -> impl Iterator<Item = &[u8]> {
    pattern
        .required()
        .iter()
        .flat_map(|piece| piece.chunks(LITERAL_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_that_ignore_case_are_indexed_and_the_others_still_mind_it() {
        let mut list = PatternList::default();
        for n in 0..20 {
            list.push(Pattern::regex(&format!(r"Bot{n}/\d+")).unwrap(), 2 * n);
            list.push(
                Pattern::regex(&format!("(?i).*(bot{n})/.+")).unwrap(),
                2 * n + 1,
            );
        }
        list.push(Pattern::regex("(?i)crawler").unwrap(), 40);
        list.build_index();
        assert!(list.unfiled.is_empty());
        let found = ["Bot7/1", "bot7/1", "a BOT19/x", "CrAwLeR", "bot7"]
            .map(|value| list.find(value.as_bytes()));
        assert_eq!(found, [Some(14), Some(15), Some(39), Some(40), None]);
    }
}
