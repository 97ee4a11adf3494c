//! The flags that say what a limit means where its rule is silent. Every command that loads rules takes them.

use clap::builder::{BoolishValueParser as Switch, PossibleValuesParser, TypedValueParser};

use crate::model::Algorithm;
use crate::rules::{LimitDefaults, Options};

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct DefaultsSettings {
    /// The algorithm of limits that name none and set no `align`
    #[arg(
        long,
        env = "WEIR_DEFAULT_ALGORITHM",
        value_name = "NAME",
        default_value = "fixed_window"
    )]
    #[arg(ignore_case = true, value_parser = algorithm())]
    default_algorithm: Algorithm,

    /// A fixed window of months follows the calendar, unless its rule has `align`
    #[arg(long, env = "WEIR_CALENDAR_MONTHS", value_parser = Switch::new())]
    pub calendar_months: bool,
}

impl DefaultsSettings {
    /// With no store to refuse a limit.
    pub(crate) fn options(&self) -> Options {
        let defaults = LimitDefaults {
            algorithm: self.default_algorithm,
            calendar_months: self.calendar_months,
        };
        Options {
            defaults,
            check: None,
        }
    }
}

fn algorithm() -> impl TypedValueParser<Value = Algorithm> {
    let named = |name: String| {
        Algorithm::ALL
            .into_iter()
            .find(|each| each.name().eq_ignore_ascii_case(&name))
    };
    PossibleValuesParser::new(Algorithm::ALL.map(Algorithm::name))
        .map(move |name| named(name).unwrap_or_default())
}
