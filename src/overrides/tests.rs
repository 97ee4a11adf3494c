//! The table, held against a plain reading of "the most specific wins".

use std::net::IpAddr;

use super::*;
use crate::model::{Entry, Intent, ValueDigest};

const KEYS: [&str; 2] = ["a", "b"];
const VALUES: [&str; 6] = [
    "x",
    "10.0.0.1",
    "10.0.1.1",
    "10.1.0.1",
    "11.0.0.1",
    "2001:db8::1",
];
const RANGES: [&str; 6] = [
    "10.0.0.1/32",
    "10.0.0.0/24",
    "10.0.0.0/16",
    "10.0.0.0/8",
    "0.0.0.0/0",
    "2001:db8::/32",
];

type Pattern = Vec<(&'static str, Cover<&'static str>)>;

fn override_of(pattern: &Pattern, expires_at: Option<Millis>) -> Override {
    let exact: Option<Vec<_>> = pattern
        .iter()
        .map(|(key, cover)| Some(Entry::new(key, cover.value()?)))
        .collect();
    let digests = |cover: &Cover<&str>| cover.map(|value| ValueDigest::of(value.as_bytes()));
    let entries = pattern
        .iter()
        .map(|(key, cover)| (key.to_string(), digests(cover)))
        .collect();
    let coverage = Coverage {
        domain: "d".into(),
        entries,
    };
    let id = exact
        .as_ref()
        .map_or(coverage.id(), |entries| SubjectId::of(b"d", entries));
    Override {
        id,
        wide: exact.is_none().then_some(coverage),
        effect: Effect::Shadow,
        expires_at,
    }
}

/// How closely each entry fits, if all do; less is closer.
fn fit(pattern: &Pattern, subject: &[(&str, &str)]) -> Option<Vec<u8>> {
    let fits = pattern
        .iter()
        .zip(subject)
        .map(|((key, cover), (asked, value))| match cover {
            _ if key != asked || pattern.len() != subject.len() => None,
            Cover::Value(own) => (own == value).then_some(0),
            Cover::Range(range) => range
                .contains(&value.parse::<IpAddr>().ok()?)
                .then(|| 200 - range.prefix_len()),
            Cover::Any => Some(255),
        });
    fits.collect()
}

#[test]
fn the_most_specific_live_override_wins_as_others_come_and_go() {
    let mut random = fastrand::Rng::with_seed(1);
    let table = Overrides::default();
    let mut held: Vec<(Pattern, Override)> = Vec::new();
    let mut winners = 0;
    for _ in 0..1500 {
        let cover = |random: &mut fastrand::Rng| match random.u8(..3) {
            0 => Cover::Value(random.choice(VALUES).unwrap()),
            1 => Cover::Range(random.choice(RANGES).unwrap().parse().unwrap()),
            _ => Cover::Any,
        };
        let pattern = (0..random.u8(1..=3))
            .map(|_| (random.choice(KEYS).unwrap(), cover(&mut random)))
            .collect();
        let new = override_of(&pattern, random.choice([None, Some(5), Some(6)]).unwrap());
        let page = if held.len() > 150 && random.bool() {
            held.swap_remove(random.usize(..held.len())).1.id.page()
        } else {
            held.retain(|(_, each)| each.id != new.id);
            held.push((pattern, new));
            held[held.len() - 1].1.id.page()
        };
        let on_page = held.iter().filter(|(_, each)| each.id.page() == page);
        table.replace(
            page,
            on_page.map(|(pattern, each)| override_of(pattern, each.expires_at)),
        );
        assert_eq!(table.count(), held.len());

        let entry = |random: &mut fastrand::Rng| {
            (random.choice(KEYS).unwrap(), random.choice(VALUES).unwrap())
        };
        let subject: Vec<_> = (0..random.u8(1..=3)).map(|_| entry(&mut random)).collect();
        let live = held.iter().filter(|(_, each)| each.expires_at != Some(5));
        let expected = live
            .filter_map(|(pattern, each)| Some((fit(pattern, &subject)?, each.id)))
            .min();
        let entries: Vec<_> = subject
            .iter()
            .map(|(key, value)| Entry::new(key, value))
            .collect();
        let asked = Descriptor::new(entries.to_vec(), Intent::Charge, 1);
        let found = table.get(b"d", &asked, None, 5).map(|found| found.id);
        assert_eq!(found, expected.map(|(_, id)| id), "{subject:?}");
        assert_eq!(table.get(b"other", &asked, None, 5), None);
        winners += usize::from(found.is_some());
    }
    assert!((500..1400).contains(&winners), "{winners}");

    (0..PAGES).for_each(|page| table.replace(page, []));
    assert!(table.count() == 0 && table.wide.read().is_empty());
}

#[test]
fn moving_a_boundary_between_texts_gives_another_subject() {
    let id = |domain: &str, key: &str, value: &str| {
        SubjectId::of(domain.as_bytes(), &[Entry::new(key, value)])
    };
    assert_ne!(id("ab", "c", "d"), id("a", "bc", "d"));
    assert_ne!(id("a", "bc", "d"), id("a", "b", "cd"));
}
