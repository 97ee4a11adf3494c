//! A wildcard or a regular expression, matched against the whole of a value in linear time.
//!
//! Both work on bytes, and `.` matches any byte: a client cannot slip past a pattern with a newline or invalid UTF-8.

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
    /// The fixed pieces of every match, in order, with anything between them. The first and last may be empty.
    pieces: Vec<Vec<u8>>,
    /// `None` if the pieces say it all.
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
                // A `*` in a piece would read as a gap in the outline.
                (HirKind::Literal(literal), Some(piece)) if !literal.0.contains(&b'*') => {
                    piece.extend(&literal.0)
                }
                (HirKind::Capture(group), _) => exact &= self.add_pieces(parts_of(&group.sub)),
                (kind, _) => {
                    self.pieces.push(Vec::new());
                    exact &= matches!(kind, HirKind::Repetition(repeat)
                        if (repeat.min, repeat.max) == (0, None) && *repeat.sub == Hir::dot(Dot::AnyByte));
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
    pub(super) fn outline(&self) -> Vec<u8> {
        self.pieces.join(&b'*')
    }

    /// Whether this surely matches everything that the wildcard `outline` does. No piece holds a `*`, so each
    /// of the outline's gaps can only fall into a gap here.
    pub(super) fn covers(&self, outline: &[u8]) -> bool {
        self.regex.is_none() && self.pieces_match(outline)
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
