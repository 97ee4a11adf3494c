//! Rules embedded in Kubernetes ConfigMaps. A manifest's other objects, and entries that hold no rules, are skipped.

use super::{Embedding, Reader};
use crate::rules::spec::DomainSpec;
use crate::rules::yaml::{self, Budget, Node, Position, Style, Value};

const TOP_FIELDS: [&str; 2] = ["domain", "descriptors"];

pub(super) fn is_manifest(document: &Node) -> bool {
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

/// What is left of rules that are commented out, or that have lost their first lines.
fn is_remnant(document: &Node) -> bool {
    document.is_null()
        || matches!(&document.value, Value::List(items) if items.iter().any(|item| item.get("key").is_some()))
}

/// For text that does not parse.
fn resembles_rules(text: &str) -> bool {
    text.contains("\"descriptors\"")
        || text
            .lines()
            .any(|line| TOP_FIELDS.iter().any(|field| line.starts_with(field)))
}

impl Reader<'_> {
    /// Returns whether the object holds rules, valid or not.
    pub(super) fn manifest(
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
