//! `warren usage`: what a project has used.

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use reqwest::Method;

use super::{Context, Pair, metadata_filter, pair};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Usage {
    /// A date in UTC, or a time like 2026-01-01T08:00Z [default: 30 days before --to]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    from: Option<Timestamp>,
    /// The period's end [default: now]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    to: Option<Timestamp>,
    /// Count only sandboxes with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<Pair>,
}

fn moment(text: &str) -> Result<Timestamp> {
    let midnight =
        || Date::strptime("%Y-%m-%d", text)?.to_zoned(TimeZone::UTC).map(|start| start.timestamp());
    text.parse()
        .or_else(|_| midnight())
        .ok()
        .context("write it like 2026-01-01 or 2026-01-01T08:00Z")
}

impl Usage {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let request = context.connect().await?.request(Method::GET, &["usage"]).await?;
        let request = request
            .query(&[("from", self.from), ("to", self.to)])
            .query(&metadata_filter(&self.metadata));
        context.format.show(&request.read().await?, |usage: &warren_model::Usage| {
            let gib_hours =
                |mib_seconds: f64| format!("{:.3} GiB-hours", mib_seconds / 1024.0 / 3600.0);
            let rows = [
                ("period", format!("{} to {}", output::time(usage.from), output::time(usage.to))),
                ("sandboxes", usage.sandboxes.to_string()),
                ("running", format!("{:.1} s", usage.running_seconds)),
                ("cpu", format!("{:.1} s", usage.cpu_seconds)),
                ("memory", gib_hours(usage.memory_mib_seconds)),
                ("storage", gib_hours(usage.storage_mib_seconds)),
                ("egress", output::size(usage.egress_bytes)),
            ];
            output::table(rows.map(|(name, value)| [name.to_owned(), value]))
        })
    }
}
