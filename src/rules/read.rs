//! A file's bytes as specs. This stage judges only the form of each field; `compile` judges what they mean.

mod document;
mod foreign;
mod manifest;
mod mapping;
mod named;
mod scalar;

use std::sync::Arc;

use super::spec::DomainSpec;
use super::yaml::{self, Budget, Node, Position};
use super::{Place, Problems};

pub(super) fn file(name: &str, content: &[u8], budget: &mut Budget, problems: &mut Problems) -> Vec<DomainSpec> {
    let mut reader = Reader { file: name.into(), embedding: Embedding::None, problems };
    let (text, _, malformed) = encoding_rs::UTF_8.decode(content);
    if malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let count = |n: usize| u32::try_from(n + 1).unwrap_or(u32::MAX);
        let line = count(before.matches('\n').count());
        let column = count(before.chars().rev().take_while(|&c| c != '\n').count());
        reader.error(Position { line, column }, "this is not UTF-8; save the file as UTF-8");
        return Vec::new();
    }
    let documents = match yaml::parse(&text, budget) {
        Ok(documents) => documents,
        Err((at, cause)) => {
            reader.error(at, cause);
            return Vec::new();
        }
    };
    let start = Position { line: 1, column: 1 };
    if documents.iter().all(Node::is_null) {
        reader.error(start, "the file is empty; it needs at least a `domain`");
        return Vec::new();
    }
    let mut domains = Vec::new();
    let mut holds_rules = false;
    for document in documents.iter().filter(|document| !document.is_null()) {
        if manifest::is_manifest(document) {
            holds_rules |= reader.manifest(document, budget, &mut domains);
        } else {
            holds_rules = true;
            domains.extend(reader.document(document));
        }
    }
    if !holds_rules {
        reader.error(start, "no ConfigMap in this manifest has an entry with a `domain` and `descriptors`");
    }
    domains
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
    embedding: Embedding,
    problems: &'p mut Problems,
}

impl Reader<'_> {
    fn place(&self, at: Position) -> Place {
        let (line, column) = match self.embedding {
            Embedding::None => (at.line, at.column),
            Embedding::Block(origin) => (origin.line + at.line - 1, origin.column + at.column - 1),
            Embedding::Quoted(origin) => (origin.line, origin.column),
        };
        Place { file: self.file.clone(), line, column }
    }

    fn error(&mut self, at: Position, message: impl Into<String>) {
        self.problems.error(self.place(at), message);
    }

    fn warn(&mut self, at: Position, message: impl Into<String>) {
        self.problems.warn(self.place(at), message);
    }
}
