//! A mapping's fields by name and type. A null field counts as absent.

use super::{Reader, scalar};
use crate::model::{Window, narrow};
use crate::rules::fields::{self, Choice, Shape};
use crate::rules::spec::Located;
use crate::rules::wording::{alternatives, nearest, quoted};
use crate::rules::yaml::{Node, Pair, Position, Style, Value};

pub(super) struct Mapping<'n> {
    pub at: Position,
    /// At most one pair for each field of the shape.
    pairs: Vec<Pair<'n>>,
    /// The `rate_limit` that a later one overrode.
    pub overridden_limit: Option<&'n Node<'n>>,
    /// Whether a field was unknown or unreadable. Its absence should then cause no second message.
    pub flawed: bool,
}

impl<'n> Mapping<'n> {
    fn pair(&self, name: &str) -> Option<&Pair<'n>> {
        self.pairs.iter().find(|pair| pair.key.text() == Some(name))
    }

    pub(super) fn key(&self, name: &str) -> Option<&'n Node<'n>> {
        self.pair(name).map(|pair| pair.key)
    }

    pub(super) fn get(&self, name: &str) -> Option<&'n Node<'n>> {
        self.pair(name)
            .map(|pair| pair.value)
            .filter(|value| !value.is_null())
    }

    /// Takes the pair unless this mapping has its field already.
    pub(super) fn inherit(&mut self, pair: Pair<'n>) -> bool {
        let missing = pair
            .key
            .text()
            .is_some_and(|name| self.pair(name).is_none());
        self.pairs.extend(missing.then_some(pair));
        missing
    }
}

impl Reader<'_> {
    /// `what` names the node in the error if it is not a mapping.
    pub(super) fn mapping<'n>(
        &mut self,
        node: &'n Node,
        shape: &Shape,
        what: &str,
    ) -> Option<Mapping<'n>> {
        let Some(pairs) = node.pairs() else {
            let found = node.text().map_or("a list".into(), quoted);
            self.error(
                node.at,
                format!(
                    "{what} must be a mapping such as `{}: ...`, not {found}",
                    shape.fields[0]
                ),
            );
            return None;
        };
        let mut mapping = Mapping {
            at: node.at,
            pairs: Vec::new(),
            overridden_limit: None,
            flawed: false,
        };
        for pair in pairs {
            let name = pair.key.text().unwrap_or_default();
            if !shape.fields.contains(&name) {
                mapping.flawed |= !self.tolerate(pair.key, shape);
            } else if let Some(earlier) = mapping
                .pairs
                .iter_mut()
                .find(|earlier| earlier.key.text() == Some(name))
            {
                self.note_override(name, earlier, &pair);
                if name == "rate_limit" {
                    mapping.overridden_limit = Some(earlier.value);
                }
                *earlier = pair;
            } else {
                mapping.pairs.push(pair);
            }
        }
        Some(mapping)
    }

    fn note_override(&mut self, name: &str, earlier: &Pair, later: &Pair) {
        let message = match (earlier.merged_at, later.merged_at) {
            (None, None) => {
                let line = self.place(earlier.key.at).line;
                format!(
                    "`{name}` is also set on line {line}, and only this one counts; is a `-` missing?"
                )
            }
            (Some(merge), None) if later.key.at < merge => format!(
                "this `{name}` counts, but envoyproxy/ratelimit lets the `<<` below override it; put the `<<` first"
            ),
            _ => return,
        };
        self.warn(later.key.at, message);
    }

    /// Reports a field that the shape lacks, and returns whether the file may load anyway.
    fn tolerate(&mut self, key: &Node, shape: &Shape) -> bool {
        let name = key.text().unwrap_or_default();
        let message = match (
            fields::home(name, self.grammar),
            nearest(name, shape.fields.iter().copied()),
        ) {
            (Some(home), _) if self.grammar.tolerated.contains(&name) => {
                self.warn(
                    key.at,
                    format!(
                        "`{name}` is ignored here; it takes effect only {}",
                        home.location
                    ),
                );
                return true;
            }
            (Some(home), _) => format!("`{name}` belongs {}", home.location),
            _ if key.text().is_none() => {
                "a field's name must be text; is this a template, not yet rendered?".into()
            }
            (None, Some(known)) => format!(
                "unknown field {}; the nearest known one is `{known}`",
                quoted(name)
            ),
            (None, None) => format!("unknown field {}", quoted(name)),
        };
        self.error(key.at, message);
        false
    }

    fn reject(&mut self, mapping: &mut Mapping, at: Position, message: impl Into<String>) {
        self.error(at, message);
        mapping.flawed = true;
    }

    /// Reports what is wrong, unless an earlier message about the mapping explains it.
    pub(super) fn reject_once(
        &mut self,
        mapping: &mut Mapping,
        at: Position,
        message: impl Into<String>,
    ) {
        if !mapping.flawed {
            self.reject(mapping, at, message);
        }
    }

    /// Reads a scalar field with `parse`, whose error completes "`name` must be ...".
    pub(super) fn scalar<'n, T>(
        &mut self,
        mapping: &mut Mapping<'n>,
        name: &str,
        parse: impl FnOnce(&'n str) -> Result<T, String>,
    ) -> Option<T> {
        let node = mapping.get(name)?;
        if matches!(node.value, Value::Scalar(_, Style::Tagged)) {
            let message = format!(
                "the `!` in `{name}` starts a YAML tag, which is ignored; to keep it, add quotes"
            );
            self.warn(mapping.key(name)?.at, message);
        }
        let message = match node.text().map(|text| (parse(text), text)) {
            Some((Ok(value), _)) => return Some(value),
            Some((Err(expected), text)) => {
                format!("`{name}` is {}, but must be {expected}", quoted(text))
            }
            None => format!(
                "`{name}` must be a single value; text that starts with `[` or `{{` needs quotes"
            ),
        };
        self.reject(mapping, node.at, message);
        None
    }

    /// Any scalar, as typed. Empty text counts as absent.
    pub(super) fn text(&mut self, mapping: &mut Mapping, name: &str) -> Option<Located<String>> {
        let text = self
            .scalar(mapping, name, Ok)
            .filter(|text| !text.is_empty())?;
        let node = mapping.get(name)?;
        let pasted = |c: char| c.is_whitespace() || "\u{200b}\u{feff}“”‘’".contains(c);
        if matches!(node.value, Value::Scalar(_, Style::Plain)) && text.trim_matches(pasted) != text
        {
            let message = format!(
                "`{name}` is {}, curly quotes or invisible characters included",
                quoted(text)
            );
            self.warn(node.at, message);
        }
        Some(Located {
            place: self.place(node.at),
            value: text.to_owned(),
        })
    }

    pub(super) fn string(&mut self, mapping: &mut Mapping, name: &str) -> String {
        self.text(mapping, name)
            .map(|text| text.value)
            .unwrap_or_default()
    }

    pub(super) fn flag(&mut self, mapping: &mut Mapping, name: &str) -> bool {
        self.scalar(mapping, name, scalar::flag) == Some(true)
    }

    pub(super) fn number(&mut self, mapping: &mut Mapping, name: &str) -> Option<u32> {
        self.number_up_to(mapping, name, u32::MAX.into())
            .map(narrow)
    }

    pub(super) fn number_up_to(
        &mut self,
        mapping: &mut Mapping,
        name: &str,
        most: u64,
    ) -> Option<u64> {
        let node = mapping.get(name)?;
        let plain = matches!(node.value, Value::Scalar(_, Style::Plain));
        if let Some(octal) = node
            .text()
            .filter(|_| plain)
            .and_then(scalar::octal)
            .filter(|octal| (8..=most).contains(octal))
        {
            self.warn(
                node.at,
                format!("a leading zero makes `{name}` octal, so it is {octal}"),
            );
            return Some(octal);
        }
        self.scalar(mapping, name, |text| scalar::count(text, most))
    }

    pub(super) fn spans(&mut self, mapping: &mut Mapping, name: &str) -> Vec<Window> {
        let mut spans = Vec::new();
        for item in self.items(mapping, name) {
            match scalar::span(item.text().unwrap_or_default()) {
                Ok(span) => spans.push(span),
                Err(wanted) => self.reject(
                    mapping,
                    item.at,
                    format!("each item of `{name}` must be {wanted}"),
                ),
            }
        }
        spans
    }

    pub(super) fn choice<T: Choice>(&mut self, mapping: &mut Mapping, name: &str) -> Option<T> {
        self.scalar(mapping, name, |text| {
            T::from_word(text.trim()).ok_or_else(|| alternatives(T::words()))
        })
    }

    /// The items of a list that are not null.
    pub(super) fn items<'n>(&mut self, mapping: &mut Mapping<'n>, name: &str) -> Vec<&'n Node<'n>> {
        let Some(node) = mapping.get(name) else {
            return Vec::new();
        };
        if let Value::List(items) = &node.value {
            return items.iter().filter(|item| !item.is_null()).collect();
        }
        self.reject(
            mapping,
            node.at,
            format!("`{name}` must be a list; start each item with `- `"),
        );
        Vec::new()
    }
}
