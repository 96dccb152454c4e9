//! `warren events` and `warren webhook`.

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;
use warren_client::{escape, patiently};
use warren_model::{CreateWebhook, CreatedWebhook, Event, Page, Webhook, limits};

use super::Context;
use crate::output::{self, Format, note, or_dash};

#[derive(clap::Args)]
pub(crate) struct Events {
    /// Only this sandbox's, by id or name; it may be deleted
    #[arg(long)]
    sandbox: Option<String>,
    /// Only this type, or those of a pattern like 'key.*'
    #[arg(long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Only the newest N, up to 1000 [default: all, or 10 with --follow]
    #[arg(long, value_name = "N")]
    last: Option<u32>,
    /// Go on printing new events; with --json, one on each line
    #[arg(short, long)]
    follow: bool,
}

impl Events {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let types = (!self.types.is_empty()).then(|| self.types.join(","));
        let filter = [("sandbox", self.sandbox), ("type", types)].into_iter();
        let filter =
            Vec::from_iter(filter.filter_map(|(name, value)| Some((name.to_owned(), value?))));
        let request =
            async || anyhow::Ok(client.request(Method::GET, &["events"]).await?.query(&filter));
        let mut events: Vec<Event> = match self.last.or(self.follow.then_some(10)) {
            None => client.list(&["events"], &filter).await?,
            Some(last) => {
                let newest =
                    request().await?.query(&[("newest_first", true)]).query(&[("limit", last)]);
                newest.read::<Page<Event>>().await?.items.into_iter().rev().collect()
            }
        };
        if !self.follow {
            return context.format.list(
                events,
                ["TIME", "TYPE", "SANDBOX", "BY", "DETAILS"],
                cells,
            );
        }
        let mut cursor = None;
        loop {
            for event in events {
                output::print(&match context.format {
                    Format::Json => output::json_line(&event)?,
                    Format::Text => output::table([cells(&event)]),
                })?;
                cursor = Some(event.id);
            }
            let next = || async {
                let request =
                    request().await?.query(&[("cursor", &cursor)]).header("prefer", "wait=25");
                request.query(&[("limit", limits::PAGE_ITEMS.end())]).read::<Page<Event>>().await
            };
            events = patiently(next).await?.items;
        }
    }
}

fn cells(event: &Event) -> [String; 5] {
    let name = event.data.get("sandbox_name").and_then(Value::as_str);
    let shown_apart = ["cause", "sandbox_name"];
    let details = event.data.iter().filter(|(field, _)| !shown_apart.contains(&field.as_str()));
    let details = details.map(|(field, value)| match value {
        Value::String(text) if !text.contains(' ') => format!("{field}={text}"),
        other => format!("{field}={other}"),
    });
    [
        output::time(event.time),
        event.kind.clone(),
        or_dash(name.or(event.sandbox_id.as_deref())),
        match (&event.key_id, event.cause()) {
            (Some(key), Some(cause)) if cause != "request" => format!("{key} ({cause})"),
            (key, cause) => or_dash(key.as_deref().or(cause)),
        },
        Vec::from_iter(details).join(" "),
    ]
}

#[derive(clap::Subcommand)]
pub(crate) enum WebhookCommand {
    /// Send events to a URL, and print the secret that signs them; it is never shown again
    #[command(after_help = "\
Example:
  warren webhook create https://hooks.example.com/warren --type 'sandbox.*' --type key.created")]
    Create {
        url: String,
        /// Send only this type, or those of a pattern like 'key.*' [default: all]
        #[arg(long = "type", value_name = "TYPE")]
        types: Vec<String>,
        /// Send the events of every project and of nodes; needs an admin key
        #[arg(long)]
        all_projects: bool,
    },
    /// List webhooks, with why any is failing
    Ls,
    /// Delete webhooks
    Rm {
        /// From `warren webhook ls`
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

impl WebhookCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        match self {
            Self::Create { url, types, all_projects } => {
                let create =
                    CreateWebhook { url, types: Some(types), all_projects: Some(all_projects) };
                let created: CreatedWebhook =
                    client.post(&["webhooks"], &create).await?.read().await?;
                context.format.show(&created, |created| {
                    note(format_args!("created webhook {}, with this secret", created.info.id));
                    escape(&created.secret)
                })
            }
            Self::Ls => {
                let headings = ["ID", "PROJECT", "URL", "TYPES", "CREATED BY", "FAILURE"];
                context.format.list(
                    client.list(&["webhooks"], &[]).await?,
                    headings,
                    |it: &Webhook| {
                        let failure = it.failure.as_ref().zip(it.failing_since.map(output::time));
                        [
                            it.id.clone(),
                            it.project_id.as_deref().unwrap_or("all").to_owned(),
                            it.url.clone(),
                            if it.types.is_empty() { "all".into() } else { it.types.join(",") },
                            it.created_by.clone(),
                            or_dash(failure.map(|(why, since)| format!("since {since}: {why}"))),
                        ]
                    },
                )
            }
            Self::Rm { ids } => {
                for id in &ids {
                    client.delete(&["webhooks", id]).await?;
                }
                Ok(())
            }
        }
    }
}
