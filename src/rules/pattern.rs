//! Wildcards and regular expressions, matched against the whole of a value in linear time.
//!
//! A [`Pattern`] works on bytes, and `.` matches any byte, so a client cannot slip past it with a
//! newline or invalid UTF-8. A regex that is only literals and `.*` is matched as a wildcard.
//!
//! A [`PatternList`] holds the patterns of sibling nodes in file order, and the first match wins. A
//! long list indexes each pattern by the rarest literal that it requires. One Aho-Corasick pass
//! over a value then finds the few patterns worth trying.

use std::collections::{BTreeMap, HashMap};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use memchr::memmem;
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson::WhichCaptures;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{self, Class, Dot, Hir, HirKind, Look};

use super::wording::shown;

const MAX_REGEX_BYTES: usize = 16 << 10;
const MAX_COMPILED_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Pattern {
    /// The fixed pieces of every match, in order, with anything between them. The first and last
    /// may be empty.
    pieces: Vec<Vec<u8>>,
    /// `None` if matching the pieces is enough.
    regex: Option<Regex>,
    /// Only with a `regex`: like `pieces`, but with the letters that match in either case too.
    caseless: Vec<Vec<u8>>,
}

impl Pattern {
    pub(super) fn wildcard(text: &str) -> Self {
        Self {
            pieces: text.split('*').map(Vec::from).collect(),
            regex: None,
            caseless: Vec::new(),
        }
    }

    /// The error is the cause, for the user.
    pub(super) fn regex(text: &str) -> Result<Self, String> {
        let hir = parse(text)?;
        let mut pattern = Self {
            pieces: vec![Vec::new()],
            regex: None,
            caseless: Vec::new(),
        };
        if !pattern.add_pieces(without_anchors(&hir)) {
            pattern.caseless.push(Vec::new());
            add_caseless(&mut pattern.caseless, parts_of(&hir));
            let whole = Hir::concat(vec![Hir::look(Look::Start), hir, Hir::look(Look::End)]);
            let config = Regex::config()
                .nfa_size_limit(Some(MAX_COMPILED_BYTES))
                .which_captures(WhichCaptures::Implicit)
                .utf8_empty(false)
                .auto_prefilter(false)
                .onepass(false)
                .dfa(false);
            let regex = Regex::builder().configure(config).build_from_hir(&whole);
            pattern.regex =
                Some(regex.map_err(|_| "it compiles to more than 1 MiB; lower its repeat counts")?);
        }
        Ok(pattern)
    }

    /// Returns whether the pieces describe `parts` exactly.
    fn add_pieces(&mut self, parts: &[Hir]) -> bool {
        let mut exact = true;
        for part in parts {
            match (part.kind(), self.pieces.last_mut()) {
                // A `*` in a piece would read as a gap in `as_wildcard`.
                (HirKind::Literal(literal), Some(piece)) if !literal.0.contains(&b'*') => {
                    piece.extend(&literal.0)
                }
                (HirKind::Capture(group), _) => exact &= self.add_pieces(parts_of(&group.sub)),
                (kind, _) => {
                    self.pieces.push(Vec::new());
                    exact &= is_dot_star(kind);
                }
            }
        }
        exact
    }

    pub(super) fn matches(&self, value: &[u8]) -> bool {
        self.pieces_match(value)
            && self
                .regex
                .as_ref()
                .is_none_or(|regex| regex.is_match(value))
    }

    fn pieces_match(&self, value: &[u8]) -> bool {
        let [first, middle @ .., last] = &self.pieces[..] else {
            return self.pieces.iter().any(|only| only == value);
        };
        let between = value
            .strip_prefix(&first[..])
            .and_then(|rest| rest.strip_suffix(&last[..]));
        let after = |rest: &[u8], piece: &Vec<u8>| {
            memmem::find(rest, piece).map(|start| start + piece.len())
        };
        between.is_some_and(|rest| {
            middle
                .iter()
                .try_fold(rest, |rest, piece| rest.get(after(rest, piece)?..))
                .is_some()
        })
    }

    /// Text that every match contains, if ASCII case is ignored.
    pub(super) fn required(&self) -> &[Vec<u8>] {
        if self.regex.is_some() {
            &self.caseless
        } else {
            &self.pieces
        }
    }

    /// A wildcard that matches at least what this pattern does.
    pub(super) fn as_wildcard(&self) -> Vec<u8> {
        self.pieces.join(&b'*')
    }

    /// Whether this pattern is certain to match everything that `wildcard` does. No piece holds a
    /// `*`, so each `*` of the wildcard can only be matched by a gap between pieces.
    pub(super) fn covers(&self, wildcard: &[u8]) -> bool {
        self.regex.is_none() && self.pieces_match(wildcard)
    }

    pub(super) fn compiled_bytes(&self) -> usize {
        self.regex.as_ref().map_or(0, Regex::memory_usage)
    }
}

fn parse(text: &str) -> Result<Hir, String> {
    if text.len() > MAX_REGEX_BYTES {
        return Err(format!("it is longer than {} KiB", MAX_REGEX_BYTES >> 10));
    }
    let mut parser = ParserBuilder::new()
        .unicode(false)
        .utf8(false)
        .dot_matches_new_line(true)
        .build();
    parser.parse(text).map_err(|error| match &error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error)
            if *error.kind() == hir::ErrorKind::UnicodeNotAllowed =>
        {
            "a class of non-ASCII characters needs `(?u)` at the start".into()
        }
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        _ => shown(error.to_string()),
    })
}

/// Collects the literals of `parts`, taking a class such as `[Aa]` as its letter.
fn add_caseless(pieces: &mut Vec<Vec<u8>>, parts: &[Hir]) {
    for part in parts {
        match (part.kind(), pieces.last_mut()) {
            (HirKind::Literal(literal), Some(piece)) => piece.extend(&literal.0),
            (HirKind::Class(Class::Bytes(class)), Some(piece))
                if let [upper, lower] = class.ranges()
                    && upper.len() + lower.len() == 2
                    && upper.start().eq_ignore_ascii_case(&lower.start()) =>
            {
                piece.push(lower.start());
            }
            (HirKind::Capture(group), _) => add_caseless(pieces, parts_of(&group.sub)),
            _ => pieces.push(Vec::new()),
        }
    }
}

fn is_dot_star(kind: &HirKind) -> bool {
    let HirKind::Repetition(repeat) = kind else {
        return false;
    };
    repeat.min == 0 && repeat.max.is_none() && *repeat.sub == Hir::dot(Dot::AnyByte)
}

fn parts_of(hir: &Hir) -> &[Hir] {
    match hir.kind() {
        HirKind::Concat(parts) => parts,
        _ => std::slice::from_ref(hir),
    }
}

fn without_anchors(hir: &Hir) -> &[Hir] {
    let parts = parts_of(hir);
    let parts = parts
        .strip_prefix(&[Hir::look(Look::Start)])
        .unwrap_or(parts);
    parts.strip_suffix(&[Hir::look(Look::End)]).unwrap_or(parts)
}

/// Up to here, trying each pattern is faster than an index.
const SHORT_LIST: usize = 8;
/// This and `LITERAL_BYTES` bound an automaton's size, as building one can take quadratic time.
const LITERALS_PER_INDEX: usize = 4096;
const LITERAL_BYTES: usize = 32;

#[derive(Debug, Default)]
pub(super) struct PatternList {
    /// Each pattern, with the index of its tree node.
    patterns: Vec<(Pattern, usize)>,
    indexes: Vec<Index>,
    /// The positions of the patterns that are in no index, ascending.
    unindexed: Vec<usize>,
}

#[derive(Debug)]
struct Index {
    literals: AhoCorasick,
    /// For each literal, the positions of its patterns, ascending.
    positions: Vec<Vec<usize>>,
}

impl PatternList {
    pub(super) fn push(&mut self, pattern: Pattern, node: usize) {
        self.unindexed.push(self.patterns.len());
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
        self.unindexed.clear();
        for (position, (pattern, _)) in self.patterns.iter().enumerate() {
            match literals(pattern)
                .min_by_key(|literal| (uses.get(literal), LITERAL_BYTES - literal.len()))
            {
                Some(literal) => groups.entry(literal).or_default().push(position),
                None => self.unindexed.push(position),
            }
        }
        for part in Vec::from_iter(groups).chunks(LITERALS_PER_INDEX) {
            let (literals, positions): (Vec<_>, Vec<_>) = part.iter().cloned().unzip();
            match AhoCorasick::builder()
                .kind(Some(AhoCorasickKind::ContiguousNFA))
                .ascii_case_insensitive(true)
                .build(literals)
            {
                Ok(literals) => self.indexes.push(Index {
                    literals,
                    positions,
                }),
                Err(_) => self.unindexed.extend(positions.concat()),
            }
        }
        self.unindexed.sort_unstable();
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Pattern, usize)> {
        self.patterns.iter().map(|(pattern, node)| (pattern, *node))
    }

    pub(super) fn find(&self, value: &[u8]) -> Option<usize> {
        self.first(value, Pattern::matches)
    }

    /// The node of the first pattern that surely matches everything that `wildcard` does.
    pub(super) fn covering(&self, wildcard: &[u8]) -> Option<usize> {
        self.first(wildcard, Pattern::covers)
    }

    /// The node of the earliest pattern for which `test` holds.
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
                let word = &mut seen[literal / 64];
                let bit = 1 << (literal % 64);
                if *word & bit == 0 {
                    *word |= bit;
                    best = improve(best, &index.positions[literal]);
                }
            }
        }
        self.patterns
            .get(improve(best, &self.unindexed))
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
        assert!(list.unindexed.is_empty());
        let found = ["Bot7/1", "bot7/1", "a BOT19/x", "CrAwLeR", "bot7"]
            .map(|value| list.find(value.as_bytes()));
        assert_eq!(found, [Some(14), Some(15), Some(39), Some(40), None]);
    }
}
