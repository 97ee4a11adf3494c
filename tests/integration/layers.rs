//! Keeps the rooms of `docs/architecture.md` apart, by reading the paths that `src/` names outside its tests.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use regex::Regex;

/// Each room, and the others that it may use. The modules of [`SERVER`] may use any.
const ROOMS: [(&str, &[&str]); 11] = [
    ("model", &[]),
    ("algorithm", &["model"]),
    ("rules", &["model"]),
    ("overrides", &["model", "rules", "store"]),
    ("decide", &["model", "algorithm", "rules", "overrides"]),
    ("counters", &["model", "algorithm"]),
    ("net", &[]),
    ("store", &["model", "algorithm", "net"]),
    ("metrics", &["model", "rules"]),
    (
        "runtime",
        &[
            "model",
            "algorithm",
            "rules",
            "overrides",
            "decide",
            "counters",
            "net",
            "store",
            "metrics",
        ],
    ),
    ("library", &["model", "rules", "decide", "store", "runtime"]),
];
/// The modules of the feature `server`.
const SERVER: [&str; 15] = [
    "admin",
    "cli",
    "config",
    "console",
    "context",
    "go_compat",
    "health",
    "http_api",
    "listen",
    "proto",
    "rlqs",
    "rls",
    "rule_source",
    "serve",
    "telemetry",
];
const WITHOUT_IO: [&str; 6] = [
    "model",
    "algorithm",
    "rules",
    "overrides",
    "decide",
    "counters",
];
/// No one of these modules of `store` uses another.
const STORES: [&str; 4] = ["redis", "memcached", "mongodb", "memory"];

type ModulePath = Vec<String>;

/// The code of each module, without comments and tests.
fn modules() -> BTreeMap<ModulePath, String> {
    fn read(folder: &Path, parent: &[String], modules: &mut BTreeMap<ModulePath, String>) {
        let declarations = fs::read_to_string(folder.with_extension("rs"))
            .unwrap_or_default()
            .replace("pub(crate) ", "");
        for path in fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let name = path.file_stem().unwrap().to_str().unwrap();
            let module = [parent, &[name.to_owned()]].concat();
            if declarations.contains(&format!("#[cfg(test)]\nmod {name};"))
                || name == "tests"
                || module == ["lib"]
                || module == ["main"]
            {
                continue;
            } else if path.is_dir() {
                read(&path, &module, modules);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                let code = text
                    .split("#[cfg(test)]\nmod tests {")
                    .next()
                    .unwrap()
                    .split_inclusive('\n');
                modules.insert(
                    module,
                    code.filter(|line| !line.trim_start().starts_with("//"))
                        .collect(),
                );
            }
        }
    }
    let mut modules = BTreeMap::new();
    read(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &[],
        &mut modules,
    );
    modules
}

/// Every path of several parts in some code, with `a::{b, c}` as `a::b` and `a::c`.
fn paths(code: &str, tokens: &Regex) -> Vec<ModulePath> {
    let (mut found, mut groups, mut path, mut previous) =
        (Vec::new(), Vec::<ModulePath>::new(), Vec::new(), "");
    for token in tokens.find_iter(code).map(|token| token.as_str()) {
        match token {
            "::" => {}
            "{" if previous == "::" => groups.push(std::mem::take(&mut path)),
            _ if previous == "::" => path.push(token.to_owned()),
            _ => {
                found.push(path);
                path = [
                    groups.last().map_or(&[][..], Vec::as_slice),
                    &[token.to_owned()],
                ]
                .concat();
                if token == "}" {
                    groups.pop();
                }
            }
        }
        previous = token;
    }
    found.retain(|path| path.len() > 1);
    found
}

fn tokens() -> Regex {
    Regex::new(r"\w+|::|\S").unwrap()
}

/// Pairs of a module and one that it names.
fn uses() -> BTreeSet<(ModulePath, ModulePath)> {
    let (modules, tokens, mut uses) = (modules(), tokens(), BTreeSet::new());
    for (module, code) in &modules {
        for path in paths(code, &tokens) {
            let ups = path.iter().take_while(|part| *part == "super").count();
            let whole = match path[0].as_str() {
                "crate" => path[1..].to_vec(),
                "super" => [&module[..module.len().saturating_sub(ups)], &path[ups..]].concat(),
                _ => continue,
            };
            let named = (1..=whole.len())
                .rev()
                .map(|parts| &whole[..parts])
                .find(|path| modules.contains_key(*path));
            uses.extend(named.map(|named| (module.clone(), named.to_vec())));
        }
    }
    assert!(
        uses.iter()
            .any(|(from, to)| from[0] == "library" && to[0] == "runtime"),
        "paths are found"
    );
    uses
}

#[track_caller]
fn assert_none(findings: impl IntoIterator<Item = String>) {
    let findings: BTreeSet<_> = findings.into_iter().collect();
    assert!(findings.is_empty(), "{findings:#?}");
}

#[test]
fn a_room_uses_only_what_it_may() {
    let store = |module: &ModulePath| {
        STORES
            .into_iter()
            .find(|store| module[0] == "store" && module.iter().any(|part| part == store))
    };
    let is_allowed = |(from, to): &(ModulePath, ModulePath)| match ROOMS
        .iter()
        .find(|(room, _)| *room == from[0])
    {
        None => SERVER.contains(&from[0].as_str()),
        Some(_) if from[0] == to[0] => store(from)
            .zip(store(to))
            .is_none_or(|(from, to)| from == to),
        Some((_, others)) => others.contains(&to[0].as_str()),
    };
    let forbidden = uses().into_iter().filter(|pair| !is_allowed(pair));
    assert_none(forbidden.map(|(from, to)| format!("{} uses {}", from.join("::"), to.join("::"))));
}

#[test]
fn the_core_has_no_io_and_only_the_server_has_a_command_line() {
    let io = r"^(tokio|redis::|std::(fs|io|env|process|thread|os|net::(Tcp|Udp|ToSocket)))|SystemTime|Instant::now";
    let (io, tokens) = (Regex::new(io).unwrap(), tokens());
    assert_none(
        modules()
            .iter()
            .filter(|(module, _)| !SERVER.contains(&module[0].as_str()))
            .flat_map(|(module, code)| {
                let is_storage = module.join("::").starts_with("overrides::storage");
                let is_pure = WITHOUT_IO.contains(&module[0].as_str()) && !is_storage;
                let paths = paths(code, &tokens).into_iter().map(|path| path.join("::"));
                let forbidden = paths
                    .filter(|path| path.starts_with("clap::") || (is_pure && io.is_match(path)));
                forbidden
                    .map(|path| format!("{} uses {path}", module.join("::")))
                    .collect::<Vec<_>>()
            }),
    );
}

/// A module and its children are one whole, so a cycle is one among siblings, each with all that is inside it.
#[test]
fn no_modules_use_each_other() {
    let among_siblings = uses().into_iter().filter_map(|(from, to)| {
        let parts = 1 + from.iter().zip(&to).position(|(from, to)| from != to)?;
        Some((from[..parts].join("::"), to[..parts].join("::")))
    });
    let mut edges: BTreeSet<_> = among_siblings.collect();
    // `config` gathers the flags that these modules declare, and they read the result.
    for part in ["admin", "go_compat", "rule_source"] {
        edges.remove(&("config".to_owned(), part.to_owned()));
    }
    // An edge that nothing leads to, or that leads nowhere, is in no cycle.
    while let Some(loose) = edges.iter().find(|(from, to)| {
        !edges.iter().any(|(_, other)| other == from) || !edges.iter().any(|(other, _)| other == to)
    }) {
        edges.remove(&loose.clone());
    }
    assert_none(
        edges
            .into_iter()
            .map(|(from, to)| format!("{from} is in a cycle through {to}")),
    );
}

#[test]
fn the_library_alone_builds_none_of_the_servers_crates() {
    let crates = |features: &[&str]| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .args([
                "tree",
                "--locked",
                "--offline",
                "--edges=no-dev",
                "--prefix=none",
            ])
            .args(features);
        let output = cargo
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    };
    let (server, library) = (crates(&[]), crates(&["--no-default-features"]));
    let names = "clap opentelemetry prost protox prometheus mimalloc notify reqwest utoipa tonic-health tracing-subscriber";
    for name in names.split(' ') {
        let has = |tree: &str| tree.lines().any(|line| line.starts_with(name));
        assert!(has(&server) && !has(&library), "{name}");
    }
}
