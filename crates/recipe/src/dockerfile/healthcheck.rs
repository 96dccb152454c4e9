//! `HEALTHCHECK`.

use std::time::Duration;

use jiff::SignedDuration;
use warren_model::Result;

use super::command;
use super::flags::Flags;
use super::lines::first_word;
use crate::Healthcheck;
use crate::config::HealthcheckOptions;
use crate::streams::invalid;

/// `None` for `HEALTHCHECK NONE`.
pub(super) fn parse(text: &str, flags: &Flags<'_>) -> Result<Option<Healthcheck>> {
    let duration = |name| match flags.plain(name)?.as_deref() {
        None | Some("0") => Ok(Duration::ZERO),
        Some(text) => (text.parse::<SignedDuration>().ok().and_then(|it| it.try_into().ok()))
            .ok_or_else(|| invalid(format!("--{name} takes a time such as 1m30s, not {text:?}"))),
    };
    let retries = flags.plain("retries")?.map_or(Ok(0), |text| {
        text.parse().map_err(|_| invalid(format!("--retries takes a number, not {text:?}")))
    })?;
    duration("start-interval")?;
    let schedule = HealthcheckOptions {
        interval: duration("interval")?,
        timeout: duration("timeout")?,
        start_period: duration("start-period")?,
        retries,
    };
    let (kind, rest) = first_word(text);
    match (&kind.to_ascii_uppercase()[..], rest) {
        ("NONE", "") => Ok(None),
        ("CMD", rest) if !matches!(rest, "" | "[]") => {
            Ok(Some(Healthcheck::new(command(rest, &[]), schedule)))
        }
        _ => Err(invalid("HEALTHCHECK takes CMD and a command, or NONE")),
    }
}
