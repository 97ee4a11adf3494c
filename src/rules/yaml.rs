//! YAML (and so JSON) as a tree that keeps each node's position and each scalar's typed text.
//!
//! This is the only module that knows the parser. An alias shares its anchor's nodes but is charged
//! to the [`Budget`] in full, so whoever walks the tree does a bounded amount of work at a bounded
//! depth.

use std::borrow::Cow;
use std::collections::HashMap;
use std::rc::Rc;

use serde_saphyr::granit_parser::{self, ErrorKind, Event, Marker, Parser, ScalarStyle};

use super::MAX_LEVELS;
use super::wording::shown;

/// Each level of descriptors takes two; the rest is left for `metadata`.
const MAX_DEPTH: usize = 100;
const MAX_EXPANDED_BYTES: usize = 128 << 20;
/// What a node is charged besides its text.
const NODE_BYTES: usize = 24;

/// A place in the text. Lines and columns count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub line: u32,
    pub column: u32,
}

impl From<&Marker> for Position {
    fn from(marker: &Marker) -> Self {
        let clamp = |n: usize| u32::try_from(n).unwrap_or(u32::MAX);
        Self {
            line: clamp(marker.line()),
            column: clamp(marker.col() + 1),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Node<'a> {
    pub at: Position,
    pub value: Value<'a>,
}

#[derive(Clone, Debug)]
pub(super) enum Value<'a> {
    Scalar(Cow<'a, str>, Style),
    List(Rc<[Node<'a>]>),
    /// Keys and values, alternating.
    Map(Rc<[Node<'a>]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    /// Unquoted, so it may stand for a null, a number or a truth value.
    Plain,
    /// A `|` block, whose lines are the file's lines.
    Block,
    Quoted,
    /// After a `!tag` that means nothing here.
    Tagged,
}

/// One key of a mapping.
pub(super) struct Pair<'n> {
    pub key: &'n Node<'n>,
    pub value: &'n Node<'n>,
    /// The position of the `<<` that brought it in.
    pub merged_at: Option<Position>,
}

impl Node<'_> {
    pub(super) fn is_null(&self) -> bool {
        let Value::Scalar(text, Style::Plain) = &self.value else {
            return false;
        };
        matches!(&**text, "" | "~" | "null" | "Null" | "NULL")
    }

    pub(super) fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar(text, _) => Some(text),
            Value::List(_) | Value::Map(_) => None,
        }
    }

    /// A list's items, or else this node alone.
    pub(super) fn one_or_many(&self) -> &[Self] {
        if let Value::List(items) = &self.value {
            items
        } else {
            std::slice::from_ref(self)
        }
    }

    /// A mapping's pairs with merge keys resolved. Of two with the same key, the later one counts.
    pub(super) fn pairs(&self) -> Option<Vec<Pair<'_>>> {
        let Value::Map(nodes) = &self.value else {
            return None;
        };
        let mut merged = Vec::new();
        let mut own = Vec::new();
        for [key, value] in nodes.as_chunks().0 {
            let sources = value.one_or_many();
            if key.text() == Some("<<")
                && sources
                    .iter()
                    .all(|source| matches!(source.value, Value::Map(_)))
            {
                let pairs = sources.iter().rev().filter_map(Node::pairs).flatten();
                merged.extend(pairs.map(|pair| Pair {
                    merged_at: Some(key.at),
                    ..pair
                }));
            } else {
                own.push(Pair {
                    key,
                    value,
                    merged_at: None,
                });
            }
        }
        merged.append(&mut own);
        Some(merged)
    }

    pub(super) fn get(&self, name: &str) -> Option<&Node<'_>> {
        self.pairs()?
            .into_iter()
            .rfind(|pair| pair.key.text() == Some(name))
            .map(|pair| pair.value)
    }
}

/// The size of everything parsed for one set of rules, with aliases expanded.
#[derive(Default)]
pub(super) struct Budget {
    spent: usize,
}

/// A finished node, with what it costs each time that it is used.
#[derive(Clone)]
struct Measured<'a> {
    node: Node<'a>,
    bytes: usize,
    depth: usize,
}

/// A list or mapping whose end is still to come.
struct Open<'a> {
    at: Position,
    anchor: usize,
    children: Vec<Node<'a>>,
    spent_before: usize,
    depth: usize,
}

/// The documents of `text`, or the position and cause of the first error.
pub(super) fn parse<'a>(
    text: &'a str,
    budget: &mut Budget,
) -> Result<Vec<Node<'a>>, (Position, String)> {
    let options =
        granit_parser::options! { emit_comments: false, block_scalar_eof_without_line_feed: true };
    let too_deep =
        || format!("this is nested too deeply; descriptors may have {MAX_LEVELS} levels");
    let mut documents = Vec::new();
    let mut stack: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Measured> = HashMap::new();
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(|error| {
            let cause = match error.kind() {
                ErrorKind::RecursionLimitExceeded => too_deep(),
                ErrorKind::UnknownAnchor | ErrorKind::MissingAnchorOrAliasName => {
                    "this alias names no anchor; a value that starts with `*` needs quotes".into()
                }
                _ => format!(
                    "invalid YAML: {}{}",
                    shown(error.info()),
                    pasting_hint(text, error.marker().line())
                ),
            };
            (error.marker().into(), cause)
        })?;
        let at = Position::from(&span.start);
        let (finished, anchor) = match event {
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                stack.push(Open {
                    at,
                    anchor: anchor_id,
                    children: Vec::new(),
                    spent_before: budget.spent,
                    depth: 0,
                });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(open) = stack.pop() else { continue };
                let wrap = if matches!(event, Event::MappingEnd { .. }) {
                    Value::Map
                } else {
                    Value::List
                };
                budget.spent += NODE_BYTES;
                let node = Node {
                    at: open.at,
                    value: wrap(open.children.into()),
                };
                (
                    Measured {
                        node,
                        bytes: budget.spent - open.spent_before,
                        depth: open.depth + 1,
                    },
                    open.anchor,
                )
            }
            Event::Scalar {
                value,
                style,
                anchor_id,
                tag,
                ..
            } => {
                let style = match (style, tag.as_ref().map(|tag| tag.core_suffix())) {
                    (_, Some(None)) => Style::Tagged,
                    (ScalarStyle::Literal { .. }, _) => Style::Block,
                    (ScalarStyle::Plain { .. }, tag) if tag != Some(Some("str")) => Style::Plain,
                    _ => Style::Quoted,
                };
                let bytes = NODE_BYTES + value.len();
                budget.spent += bytes;
                (
                    Measured {
                        node: Node {
                            at,
                            value: Value::Scalar(value, style),
                        },
                        bytes,
                        depth: 0,
                    },
                    anchor_id,
                )
            }
            Event::Alias { anchor_id, .. } => {
                let target = anchors
                    .get(&anchor_id)
                    .ok_or((at, "this alias is inside its own anchor".to_owned()))?;
                budget.spent += target.bytes;
                (target.clone(), 0)
            }
            _ => continue,
        };
        if budget.spent > MAX_EXPANDED_BYTES {
            return Err((
                at,
                format!(
                    "with aliases expanded, the rules pass {} MiB",
                    MAX_EXPANDED_BYTES >> 20
                ),
            ));
        }
        if stack.len() + finished.depth > MAX_DEPTH {
            return Err((at, too_deep()));
        }
        if anchor != 0 {
            anchors.insert(anchor, finished.clone());
        }
        match stack.last_mut() {
            Some(parent) => {
                parent.depth = parent.depth.max(finished.depth);
                parent.children.push(finished.node);
            }
            None => documents.push(finished.node),
        }
    }
    Ok(documents)
}

/// The parser notices these mistakes only on the following line, and then blames something else.
fn pasting_hint(text: &str, error_line: usize) -> String {
    let nearby = text
        .lines()
        .take(error_line)
        .skip(error_line.saturating_sub(3));
    let mut hints = nearby.filter_map(|line| {
        if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
            Some(format!(
                "; retype the non-breaking space in `{}`",
                shown(line.trim_ascii())
            ))
        } else {
            line.trim_start()
                .starts_with("//")
                .then(|| "; a comment starts with `#`, not `//`".to_owned())
        }
    });
    hints.next().unwrap_or_default()
}
