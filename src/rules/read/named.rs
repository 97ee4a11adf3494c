//! The fields whose keys are the user's own: `normalize`, and the headers of `on_deny`.

use super::Reader;
use crate::rules::fields::{Choice, ON_DENY};
use crate::rules::normalize::Normalizer;
use crate::rules::spec::{Located, NormalizeSpec, OnDenySpec};
use crate::rules::wording::{alternatives, quoted};
use crate::rules::yaml::Node;

impl Reader<'_> {
    pub(super) fn normalize(&mut self, node: &Node) -> Vec<NormalizeSpec> {
        let mut specs = Vec::new();
        let listed = self.named(node, "normalize", "user: [trim, lowercase]");
        for (key, steps) in listed.into_iter().filter(|(_, steps)| !steps.is_null()) {
            let mut spec = NormalizeSpec {
                place: key.place,
                key: key.value,
                steps: Vec::new(),
            };
            for item in steps.one_or_many() {
                match item
                    .text()
                    .and_then(|word| Normalizer::from_word(word.trim()))
                {
                    Some(step) if spec.steps.contains(&step) => {
                        self.error(item.at, format!("`{}` is listed twice", step.word()))
                    }
                    Some(step) => spec.steps.push(step),
                    None => {
                        let (found, words) = (
                            item.text().map_or("nested".into(), quoted),
                            Normalizer::words(),
                        );
                        self.error(
                            item.at,
                            format!(
                                "a step of `normalize` is {found}, but must be {}",
                                alternatives(words)
                            ),
                        );
                    }
                }
            }
            specs.push(spec);
        }
        specs
    }

    pub(super) fn on_deny(&mut self, node: &Node) -> Option<OnDenySpec> {
        let fields = &mut self.mapping(node, &ON_DENY, "`on_deny`")?;
        let mut spec = OnDenySpec {
            body: self.text(fields, "body"),
            headers: Vec::new(),
        };
        let headers = fields
            .get("headers")
            .map(|node| self.named(node, "headers", "content-type: application/json"));
        for (name, value) in headers
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
        {
            match value.text() {
                Some(text) => spec.headers.push((name, text.into())),
                None => self
                    .error(value.at, "a header must be a single value; text that starts with `[` or `{` needs quotes"),
            }
        }
        (!fields.flawed).then_some(spec)
    }

    /// The pairs of a mapping. One that came through `<<` gives way to a later one of the same name.
    fn named<'n>(
        &mut self,
        node: &'n Node,
        field: &str,
        example: &str,
    ) -> Vec<(Located<String>, &'n Node<'n>)> {
        let Some(pairs) = node.pairs() else {
            self.error(
                node.at,
                format!("`{field}` must be a mapping such as `{example}`"),
            );
            return Vec::new();
        };
        let mut later = hashbrown::HashSet::new();
        let mut named = Vec::new();
        for pair in pairs.iter().rev() {
            match pair.key.text().filter(|name| !name.is_empty()) {
                Some(name) if !later.insert(name) && pair.merged_at.is_some() => {}
                Some(name) => named.push((
                    Located {
                        place: self.place(pair.key.at),
                        value: name.into(),
                    },
                    pair.value,
                )),
                None => self.error(pair.key.at, format!("each name in `{field}` must be text")),
            }
        }
        named.reverse();
        named
    }
}
