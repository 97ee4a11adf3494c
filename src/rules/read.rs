//! The second stage of loading: turns a file's bytes into specs. It checks only each field's type;
//! `compile` checks what the fields mean.
//!
//! This file decodes the text, and works out what each YAML document in it is:
//!
//! - Rules, which `document` reads with the typed getters of `mapping`.
//! - A Kubernetes manifest, whose ConfigMap entries may hold rules as text.
//! - Tests for `weir test`, which are skipped here and read by `suite`.
//! - Something else, such as Helm values. It gets one error that says so, not one for each field.

mod document;
mod mapping;
#[cfg(feature = "server")]
pub(crate) mod suite;

use std::borrow::Cow;
use std::sync::Arc;

use super::fields::{self, DOCUMENT, Grammar, RULES};
use super::spec::DomainSpec;
use super::wording::nearest;
use super::yaml::{self, Budget, Node, Position, Style, Value};
use super::{Place, Problems};

const START: Position = Position { line: 1, column: 1 };

/// Reads one file's domains. Returns `None` for a file of tests, which may sit among the rules.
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
    if !documents.is_empty() && documents.iter().all(is_suite) {
        return None;
    }
    let mut domains = Vec::new();
    let mut holds_rules = documents.is_empty();
    for document in &documents {
        if is_manifest(document) {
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

/// Reads one file, and reports each problem at its place in that file.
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

    /// The documents that are not empty. If there are none, it has reported an error.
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

const TOP_FIELDS: [&str; 2] = ["domain", "descriptors"];

fn is_manifest(document: &Node) -> bool {
    document.get("kind").is_some() && !is_rules(document)
}

fn is_rules(document: &Node) -> bool {
    TOP_FIELDS.iter().any(|field| document.get(field).is_some())
}

fn is_named_as_rules(name: &Node) -> bool {
    name.text().is_some_and(|name| {
        [".yaml", ".yml", ".json"]
            .iter()
            .any(|ending| name.ends_with(ending))
    })
}

/// Whether this looks like rules that are commented out, or that have lost their first lines.
fn is_remnant(document: &Node) -> bool {
    match &document.value {
        Value::List(items) => items.iter().any(|item| item.get("key").is_some()),
        _ => document.is_null(),
    }
}

/// Whether text that does not parse was probably meant as rules.
fn resembles_rules(text: &str) -> bool {
    text.contains("\"descriptors\"")
        || text
            .lines()
            .any(|line| TOP_FIELDS.iter().any(|field| line.starts_with(field)))
}

impl Reader<'_> {
    /// Reads the rules in a Kubernetes object. Returns whether it holds any, valid or not.
    fn manifest(
        &mut self,
        object: &Node,
        budget: &mut Budget,
        domains: &mut Vec<DomainSpec>,
    ) -> bool {
        let mut holds_rules = false;
        match (
            object.get("kind").and_then(Node::text),
            object.get("items").map(|items| &items.value),
        ) {
            (Some("ConfigMap"), _) => {
                for entry in object.get("data").and_then(Node::pairs).unwrap_or_default() {
                    holds_rules |= self.entry(entry.key, entry.value, budget, domains);
                }
            }
            (Some("List" | "ConfigMapList"), Some(Value::List(items))) => {
                for item in items.iter() {
                    holds_rules |= self.manifest(item, budget, domains);
                }
            }
            _ => {}
        }
        holds_rules
    }

    /// Reads one entry of a ConfigMap. Returns whether it holds rules, valid or not.
    fn entry(
        &mut self,
        name: &Node,
        entry: &Node,
        budget: &mut Budget,
        domains: &mut Vec<DomainSpec>,
    ) -> bool {
        let Value::Scalar(text, style) = &entry.value else {
            self.error(
                entry.at,
                "a ConfigMap's entry must be text; put `|` after its name",
            );
            return true;
        };
        let embedding = if *style == Style::Block {
            // The parser places a block at its first line that is not blank.
            let blank_lines =
                u32::try_from(text.bytes().take_while(|&byte| byte == b'\n').count()).unwrap_or(0);
            Embedding::Block(Position {
                line: entry.at.line.saturating_sub(blank_lines),
                ..entry.at
            })
        } else {
            Embedding::Quoted(entry.at)
        };
        let mut reader = Reader {
            file: self.file.clone(),
            grammar: self.grammar,
            embedding,
            problems: self.problems,
        };
        match yaml::parse(text, budget) {
            Ok(documents) if documents.iter().any(is_rules) => {
                let documents = documents.iter().filter(|document| !document.is_null());
                domains.extend(documents.filter_map(|document| reader.document(document)));
            }
            Err((at, cause)) if resembles_rules(text) => reader.error(at, cause),
            Ok(documents) if is_named_as_rules(name) && documents.iter().all(is_remnant) => {
                self.warn(
                    name.at,
                    "this entry has no `domain`; mounted as a rule file, it would be an error",
                );
                return false;
            }
            _ => return false,
        }
        true
    }
}

/// Top-level fields that the values of most Helm charts have.
const HELM_FIELDS: [&str; 10] = [
    "affinity",
    "fullnameOverride",
    "global",
    "image",
    "nameOverride",
    "nodeSelector",
    "replicaCount",
    "resources",
    "serviceAccount",
    "tolerations",
];

/// Whether a document is for `weir test`. One that also has `descriptors` is rules with a stray
/// field, and must not be skipped.
fn is_suite(document: &Node) -> bool {
    document.get("tests").is_some() && document.get("descriptors").is_none()
}

impl Reader<'_> {
    /// The error for a document that is not rules at all. `None` if it was meant as rules, however
    /// badly.
    fn not_rules_message(&self, document: &Node) -> Option<String> {
        let pairs = document.pairs()?;
        let names = || pairs.iter().filter_map(|pair| pair.key.text());
        let is_known = |name: &str| {
            fields::home(name, &RULES).is_some()
                || nearest(name, DOCUMENT.fields.iter().copied()).is_some()
        };
        let has_helm_field = names().any(|name| HELM_FIELDS.contains(&name));
        let unknown_fields = names().filter(|name| !is_known(name)).count();
        if names().any(|name| ["domain", "descriptors"].contains(&name)) {
            // A chart may well have a `domain` of its own.
            (has_helm_field && unknown_fields > 1).then(|| self.helm_values(document))
        } else if has_helm_field || unknown_fields > 0 && nested_rules(document).is_some() {
            Some(self.helm_values(document))
        } else {
            (unknown_fields > 1).then(|| {
                "this is not a rule file: it has neither `domain` nor `descriptors`".into()
            })
        }
    }

    fn helm_values(&self, document: &Node) -> String {
        let advice = match nested_rules(document) {
            Some(at) => format!(
                "the rules on line {} can go in a file of their own",
                self.place(at).line
            ),
            None => "to check a chart: helm template CHART | weir validate /dev/stdin".into(),
        };
        format!("this looks like a Helm values file, not like rules; {advice}")
    }
}

/// Where rules sit inside a document, as a mapping or as text.
fn nested_rules(node: &Node) -> Option<Position> {
    let (Value::List(children) | Value::Map(children)) = &node.value else {
        return None;
    };
    children.iter().find_map(|child| {
        let as_text = child
            .text()
            .is_some_and(|text| text.lines().any(|line| line.starts_with("descriptors:")));
        if as_text || child.get("descriptors").is_some() {
            Some(child.at)
        } else {
            nested_rules(child)
        }
    })
}
