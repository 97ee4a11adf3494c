//! A file's bytes as specs. This stage judges only the form of each field; `compile` judges what they mean.

mod document;
mod foreign;
mod manifest;
mod mapping;
mod named;
mod scalar;
#[cfg(feature = "server")]
pub(super) mod suite;

use std::borrow::Cow;
use std::sync::Arc;

use super::fields::{Grammar, RULES};
use super::spec::DomainSpec;
use super::yaml::{self, Budget, Node, Position};
use super::{Place, Problems};

const START: Position = Position { line: 1, column: 1 };

/// `None` for a file of `weir test`, which may sit among the rules.
pub(super) fn file(
    name: &str,
    content: &[u8],
    budget: &mut Budget,
    problems: &mut Problems,
) -> Option<Vec<DomainSpec>> {
    let mut reader = Reader {
        file: name.into(),
        grammar: &RULES,
        embedding: Embedding::None,
        problems,
    };
    let Some(text) = reader.decode(content) else {
        return Some(Vec::new());
    };
    let documents = reader.documents(&text, budget, "a `domain`");
    if !documents.is_empty() && documents.iter().all(foreign::is_suite) {
        return None;
    }
    let mut domains = Vec::new();
    let mut holds_rules = documents.is_empty();
    for document in &documents {
        if manifest::is_manifest(document) {
            holds_rules |= reader.manifest(document, budget, &mut domains);
        } else {
            holds_rules = true;
            domains.extend(reader.document(document));
        }
    }
    if !holds_rules {
        reader.error(
            START,
            "no ConfigMap in this manifest has an entry with a `domain` and `descriptors`",
        );
    }
    Some(domains)
}

/// How positions in the text being read map to the file.
#[derive(Clone, Copy)]
enum Embedding {
    None,
    /// The text is an indented block whose first character is here.
    Block(Position),
    /// The text is a quoted string here, whose lines are not the file's.
    Quoted(Position),
}

struct Reader<'p> {
    file: Arc<str>,
    grammar: &'static Grammar,
    embedding: Embedding,
    problems: &'p mut Problems,
}

impl Reader<'_> {
    fn decode<'c>(&mut self, content: &'c [u8]) -> Option<Cow<'c, str>> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(content);
        if !malformed {
            return Some(text);
        }
        let before = text
            .split(char::REPLACEMENT_CHARACTER)
            .next()
            .unwrap_or_default();
        let count = |n: usize| u32::try_from(n + 1).unwrap_or(u32::MAX);
        let line = count(before.matches('\n').count());
        let column = count(before.chars().rev().take_while(|&c| c != '\n').count());
        self.error(
            Position { line, column },
            "this is not UTF-8; save the file as UTF-8",
        );
        None
    }

    /// Those that are not empty. If there are none, it has said why.
    fn documents<'t>(&mut self, text: &'t str, budget: &mut Budget, needed: &str) -> Vec<Node<'t>> {
        let Ok(mut documents) =
            yaml::parse(text, budget).map_err(|(at, cause)| self.error(at, cause))
        else {
            return Vec::new();
        };
        documents.retain(|document| !document.is_null());
        if documents.is_empty() {
            self.error(
                START,
                format!("the file is empty; it needs at least {needed}"),
            );
        }
        documents
    }

    fn place(&self, at: Position) -> Place {
        let (line, column) = match self.embedding {
            Embedding::None => (at.line, at.column),
            Embedding::Block(origin) => (origin.line + at.line - 1, origin.column + at.column - 1),
            Embedding::Quoted(origin) => (origin.line, origin.column),
        };
        Place {
            file: self.file.clone(),
            line,
            column,
        }
    }

    fn error(&mut self, at: Position, message: impl Into<String>) {
        self.problems.error(self.place(at), message);
    }

    fn warn(&mut self, at: Position, message: impl Into<String>) {
        self.problems.warn(self.place(at), message);
    }
}
