//! `weir explain`: which rule each descriptor reaches, or why none does. It needs no running service.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::check::Question;
use super::{ERROR, fail, validate};
use crate::config::LimitDefaultFlags;
use crate::model::KeyFormat;
use crate::rules::Explanation;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A rule file or a folder of them
    #[arg(long, env = "WEIR_RULES", value_name = "PATH")]
    rules: PathBuf,
    /// Show store keys as `serve` makes them with this prefix
    #[arg(
        long,
        env = "WEIR_KEY_PREFIX",
        default_value = "weir",
        value_name = "PREFIX"
    )]
    key_prefix: String,
    /// Show store keys as `serve --hash-values` makes them
    #[arg(long, env = "WEIR_HASH_VALUES", value_parser = clap::builder::BoolishValueParser::new())]
    hash_values: bool,
    #[command(flatten)]
    defaults: LimitDefaultFlags,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    question: Question,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    explanation: Explanation,
    /// One for each limit that needs a counter.
    store_keys: Vec<String>,
}

pub(super) fn run(args: Args) -> ExitCode {
    let format = match KeyFormat::new(&args.key_prefix, args.hash_values) {
        Ok(format) => format,
        Err(cause) => return fail(ERROR, cause),
    };
    let Some(loaded) = validate::load(args.rules, &args.defaults.rule_options()) else {
        return ERROR.into();
    };
    let domain = args.question.domain.as_bytes();
    let reports: Vec<Report> = (args.question.descriptors.iter())
        .map(|descriptor| {
            let explanation = loaded.rules.explain(domain, descriptor);
            let rule = explanation
                .rule
                .as_ref()
                .map(|rule| &loaded.rules.rules()[rule.id]);
            let keys = rule.into_iter().flat_map(|rule| {
                let counted = rule
                    .limits
                    .iter()
                    .filter(|named| named.limit.requests_per_unit > 0);
                counted.map(|named| format.key(named.limit.meter, domain, rule.counted(descriptor)))
            });
            Report {
                store_keys: keys.map(|key| key.as_str().to_owned()).collect(),
                explanation,
            }
        })
        .collect();
    if print(&reports, args.json).is_ok() {
        ExitCode::SUCCESS
    } else {
        ERROR.into()
    }
}

fn print(reports: &[Report], json: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if json {
        serde_json::to_writer_pretty(&mut out, reports)?;
        return writeln!(out);
    }
    for Report {
        explanation,
        store_keys,
    } in reports
    {
        writeln!(out, "{explanation}")?;
        store_keys
            .iter()
            .try_for_each(|key| writeln!(out, "  store key: {key}"))?;
    }
    Ok(())
}
