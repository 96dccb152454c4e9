//! `warren df` and `warren prune`.

use std::io::{self, IsTerminal};

use anyhow::{Context as _, Result, ensure};
use jiff::fmt::friendly::SpanParser;
use jiff::{SpanRelativeTo, Unit};
use reqwest::Method;
use warren_client::code_of;
use warren_model::{Code, Prunable, Storage, StorageItem, StorageKind, word};

use super::Context;
use crate::output::{self, note, or_dash, size};

pub(crate) async fn df(context: &Context) -> Result<()> {
    let storage: Storage = context.connect().await?.get(&["storage"]).await?;
    context.format.show(&storage, |Storage { used_bytes, quota_bytes, items, host }| {
        let headings = ["KIND", "ID", "NAME", "SANDBOX", "SIZE", "DELETING FREES"].map(str::to_owned);
        let table = output::table([headings].into_iter().chain(items.iter().map(cells)));
        let quota = quota_bytes.map_or(", and has no quota".into(), |it| format!(" of {}", size(it)));
        let host = host.map(|host| {
            let (built_in, free) = (size(host.built_in_templates_bytes), size(host.free_bytes));
            format!("\nBuilt-in templates use {built_in}, and {free} is free. `warren project ls` has other projects' use.")
        });
        format!("{table}\n\nThe project uses {}{quota}.{}", size(*used_bytes), host.unwrap_or_default())
    })
}

fn cells(item: &StorageItem) -> [String; 6] {
    let deleted = (item.kind == StorageKind::Checkpoint).then_some("deleted");
    [
        word(&item.kind),
        or_dash(item.id.as_ref()),
        or_dash(item.name.as_ref()),
        or_dash(item.sandbox_id.as_deref().or(deleted)),
        size(item.bytes),
        size(item.frees_bytes),
    ]
}

#[derive(clap::Args)]
pub(crate) struct Prune {
    /// Only checkpoints that were made at least this long ago, like 7d, 12h or 90s
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    older_than: Option<u32>,
    /// Delete them without asking
    #[arg(short, long)]
    yes: bool,
}

fn seconds(text: &str) -> Result<u32> {
    let span = SpanParser::new().parse_span(text).ok().filter(|span| !span.is_negative());
    let total =
        span.and_then(|it| it.total((Unit::Second, SpanRelativeTo::days_are_24_hours())).ok());
    Ok(total.context("give a number and a unit, like 2w, 7d, 12h, 30m or 90s")? as u32)
}

impl Prune {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let request = client.request(Method::GET, &["storage", "prunable"]).await?;
        let prunable: Prunable = request.query(&[("older_than_s", self.older_than)]).read().await?;
        let Prunable { items, truncated, frees_bytes } = prunable;
        if items.is_empty() {
            note("there is nothing to prune");
            return context.format.show_only_json(&warren_model::Page { items, next_cursor: None });
        }
        context.format.list(
            items.clone(),
            ["ID", "SANDBOX", "STORED", "CREATED", "NOTE"],
            |it| {
                let (stored, created) = (size(it.stored_bytes), output::time(it.created_at));
                [
                    it.id.to_string(),
                    it.sandbox_id.to_string(),
                    stored,
                    created,
                    or_dash(it.note.as_ref()),
                ]
            },
        )?;
        let what = format!(
            "{} of deleted sandboxes, to free at least {}",
            count(items.len()),
            size(frees_bytes)
        );
        if !self.yes {
            confirm(&what)?;
        }
        for checkpoint in &items {
            match client.delete(&["checkpoints", &checkpoint.id]).await {
                Err(error) if code_of(&error) == Some(Code::CheckpointNotFound) => {}
                deleted => deleted?,
            }
        }
        note(format_args!(
            "deleted {what}{}",
            if truncated { "; run it again for more" } else { "" }
        ));
        Ok(())
    }
}

fn count(checkpoints: usize) -> String {
    format!("{checkpoints} checkpoint{}", if checkpoints == 1 { "" } else { "s" })
}

fn confirm(what: &str) -> Result<()> {
    ensure!(io::stdin().is_terminal(), "nothing was deleted; add --yes to delete {what}");
    note(format_args!("delete {what}? [y/N]"));
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was deleted");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_needs_a_unit_that_has_one_length() {
        let parsed = ["7d", "1w 1s", "90 minutes", "7", "-1d", "1mo"].map(|it| seconds(it).ok());
        assert_eq!(parsed, [Some(604_800), Some(604_801), Some(5400), None, None, None]);
    }
}
