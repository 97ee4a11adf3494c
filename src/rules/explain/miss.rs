//! The likeliest cause of a miss, found by trying the usual mistakes.

use super::{Miss, MissKind, descriptor_text, entry_text};
use crate::model::Entry;
use crate::rules::tree::{Branches, Level, Node};
use crate::rules::wording::{alternatives, quoted, suggestion};
use crate::rules::{Domain, RuleSet, Selector, client_network};

const MAX_LISTED: usize = 6;
const MAX_COMPARED: usize = 1000;
/// The most entries whose every order is tried.
const MAX_REORDERED: usize = 6;

pub(super) fn unknown_domain(rules: &RuleSet, name: &[u8]) -> Miss {
    let known: Vec<&str> = rules.domains().map(|domain| &**domain.name()).collect();
    let cause = format!("unknown domain {}", quoted(name));
    if let Some(other) = other_case(name, &known) {
        return letter_case(&cause, other);
    }
    let cause = match known.len() {
        0 => format!("{cause}; no rules are loaded"),
        _ => format!(
            "{cause}; the rules have {}{}",
            list(&known),
            hint(name, &known)
        ),
    };
    Miss {
        kind: MissKind::UnknownDomain,
        cause,
    }
}

/// `path` holds the nodes that the first entries matched.
pub(super) fn in_domain(domain: &Domain, entries: &[Entry], path: &[&Node]) -> Miss {
    let level = path.last().map_or(&domain.top, |node| &node.below);
    if let Some(order) = working_order(domain, entries) {
        let cause = format!(
            "the entries are in the wrong order; {} reaches a rule",
            descriptor_text(&order)
        );
        return Miss {
            kind: MissKind::WrongOrder,
            cause,
        };
    }
    let depth = path.len();
    let mut miss = match (entries.get(depth), path.last()) {
        (None, Some(node)) if level.is_empty() => Miss {
            kind: MissKind::NoLimit,
            cause: format!("the descriptor at {} has no `rate_limit`", node.place),
        },
        (_, None) if level.is_empty() => Miss {
            kind: MissKind::NoLimit,
            cause: "the domain has no descriptors".into(),
        },
        (None, _) => {
            let next = list(&keys(level));
            let cause = format!(
                "too few entries: the limits are deeper, and level {} takes {next}",
                depth + 1
            );
            Miss {
                kind: MissKind::TooFewEntries,
                cause,
            }
        }
        (Some(entry), _) if level.is_empty() => {
            let cause = format!(
                "too many entries: the rules end at level {depth}, before {}",
                entry_text(entry)
            );
            Miss {
                kind: MissKind::TooManyEntries,
                cause,
            }
        }
        (Some(entry), _) => match level.get(&entry.key[..]) {
            Some(branches) => unknown_value(domain, branches, entry, depth + 1),
            None => unknown_key(domain, level, entry, depth + 1),
        },
    };
    if let Some(place) = bare_key_route(domain, entries, path) {
        miss.cause += &format!(
            ". The bare key at {place} leads to a rule, but a closer match won and is final"
        );
    } else if depth < entries.len() && path.last().is_some_and(|node| node.rule.is_some()) {
        miss.cause +=
            &format!(". The limit at level {depth} applies only to a descriptor that ends there");
    }
    miss
}

fn unknown_key(domain: &Domain, level: &Level, entry: &Entry, number: usize) -> Miss {
    let keys = keys(level);
    let cause = format!("level {number} has no key {}", quoted(&entry.key));
    if let Some(other) = other_case(&entry.key, &keys) {
        return letter_case(&cause, other);
    }
    let hint = match domain
        .nodes
        .iter()
        .find(|node| node.step.key.as_bytes() == entry.key)
    {
        Some(node) => format!("; that key is elsewhere in the tree, at {}", node.place),
        None => hint(&entry.key, &keys),
    };
    Miss {
        kind: MissKind::UnknownKey,
        cause: format!("{cause}, only {}{hint}", list(&keys)),
    }
}

fn unknown_value(domain: &Domain, branches: &Branches, entry: &Entry, number: usize) -> Miss {
    let selectors: Vec<&Selector> = branches
        .nodes()
        .iter()
        .map(|&node| &domain.nodes[node].step.selector)
        .collect();
    let texts: Vec<&str> = selectors.iter().map(|selector| selector.text()).collect();
    let cause = format!(
        "at level {number}, {} has no value {}",
        quoted(&entry.key),
        quoted(&entry.value)
    );
    let recased = [
        entry.value.to_ascii_lowercase(),
        entry.value.to_ascii_uppercase(),
    ];
    let recased = recased
        .iter()
        .find_map(|value| Some(domain.nodes[branches.find(value)?].step.selector.text()));
    if let Some(other) = other_case(&entry.value, &texts).or(recased) {
        return letter_case(&cause, other);
    }
    let has = |wanted: fn(&Selector) -> bool| selectors.iter().any(|selector| wanted(selector));
    let hint = if has(|selector| matches!(selector, Selector::Cidr(_)))
        && client_network(&entry.value).is_none()
    {
        "; a `cidr` matches only an IP address or a network".into()
    } else if has(|selector| matches!(selector, Selector::Regex(_))) {
        "; a `regex` must match the whole value".into()
    } else {
        hint(&entry.value, &texts)
    };
    Miss {
        kind: MissKind::UnknownValue,
        cause: format!("{cause}, only {}{hint}", list(&texts)),
    }
}

fn letter_case(cause: &str, other: &str) -> Miss {
    Miss {
        kind: MissKind::LetterCase,
        cause: format!("{cause}; {} differs in letter case", quoted(other)),
    }
}

/// Another order of the same entries that reaches a rule.
fn working_order(domain: &Domain, entries: &[Entry]) -> Option<Vec<Entry>> {
    fn arrange(domain: &Domain, level: &Level, entries: &mut [Entry]) -> bool {
        (0..entries.len()).any(|first| {
            entries.swap(0, first);
            let works =
                domain
                    .child(level, &entries[0])
                    .is_some_and(|node| match &mut entries[1..] {
                        [] => node.rule.is_some(),
                        rest => arrange(domain, &node.below, rest),
                    });
            if !works {
                entries.swap(0, first);
            }
            works
        })
    }
    let mut entries = (entries.len() <= MAX_REORDERED).then(|| entries.to_vec())?;
    arrange(domain, &domain.top, &mut entries).then_some(entries)
}

/// The place of a bare key that was passed over, and through which the descriptor would have reached a rule.
fn bare_key_route(domain: &Domain, entries: &[Entry], path: &[&Node]) -> Option<String> {
    let levels = [&domain.top]
        .into_iter()
        .chain(path.iter().map(|node| &node.below));
    levels
        .zip(entries)
        .enumerate()
        .find_map(|(depth, (level, entry))| {
            let bare = &domain.nodes[level.get(&entry.key[..])?.any?];
            let last = entries[depth + 1..]
                .iter()
                .try_fold(bare, |node, entry| domain.child(&node.below, entry))?;
            last.rule.map(|_| bare.place.to_string())
        })
}

fn keys(level: &Level) -> Vec<&str> {
    let mut keys: Vec<&str> = level
        .keys()
        .filter_map(|key| str::from_utf8(key).ok())
        .collect();
    keys.sort_unstable();
    keys
}

fn other_case<'a>(typed: &[u8], known: &[&'a str]) -> Option<&'a str> {
    known
        .iter()
        .copied()
        .find(|name| name.as_bytes().eq_ignore_ascii_case(typed))
}

fn list(names: &[&str]) -> String {
    let more = (names.len() > MAX_LISTED).then(|| format!("{} more", names.len() - MAX_LISTED));
    alternatives(names.iter().take(MAX_LISTED).map(quoted).chain(more))
}

/// A suggestion, where the list is too long to show whole.
fn hint(typed: &[u8], known: &[&str]) -> String {
    let typed = str::from_utf8(typed)
        .ok()
        .filter(|_| known.len() > MAX_LISTED);
    typed
        .map(|typed| suggestion(typed, known.iter().copied().take(MAX_COMPARED)))
        .unwrap_or_default()
}
