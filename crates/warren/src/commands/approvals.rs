//! `warren approvals`, `warren approve` and `warren deny`.

use std::collections::HashSet;

use anyhow::Result;
use reqwest::Method;
use warren_client::{Client, escape, patiently};
use warren_model::{Approval, ApprovalDecision, DecideApproval, Event, Held, Page};

use super::Context;
use crate::output::{self, Format};

#[derive(clap::Args)]
pub(crate) struct Approvals {
    /// Only this sandbox's, by id or name
    #[arg(long)]
    sandbox: Option<String>,
    /// Go on printing new ones; with --json, one on each line
    #[arg(short, long)]
    follow: bool,
}

impl Approvals {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let filter = Vec::from_iter(self.sandbox.map(|sandbox| ("sandbox".to_owned(), sandbox)));
        let pending = || client.list::<Approval>(&["approvals"], &filter);
        if !self.follow {
            return context.format.list(
                pending().await?,
                ["ID", "SANDBOX", "EXPIRES", "REQUEST"],
                cells,
            );
        }
        let (mut cursor, mut shown) = (newest_event(&client, None).await?, HashSet::new());
        loop {
            let approvals = patiently(pending).await?;
            for approval in approvals.iter().filter(|it| !shown.contains(&it.id)) {
                output::print(&match context.format {
                    Format::Json => output::json_line(approval)?,
                    Format::Text => output::table([cells(approval)]),
                })?;
            }
            shown = approvals.into_iter().map(|approval| approval.id).collect();
            cursor = patiently(|| newest_event(&client, Some(&cursor))).await?.or(cursor);
        }
    }
}

/// With a cursor, it waits for a newer one.
async fn newest_event(client: &Client, cursor: Option<&Option<String>>) -> Result<Option<String>> {
    let request = client.request(Method::GET, &["events"]).await?;
    let request = request.query(&[("type", "approval.requested")]);
    let request = match cursor {
        Some(cursor) => request.query(&[("cursor", cursor)]).header("prefer", "wait=25"),
        None => request.query(&[("newest_first", "true"), ("limit", "1")]),
    };
    Ok(request.read::<Page<Event>>().await?.items.pop().map(|event| event.id))
}

fn cells(approval: &Approval) -> [String; 4] {
    let sandbox = approval.sandbox_name.clone().unwrap_or(approval.sandbox_id.to_string());
    [
        approval.id.clone(),
        sandbox,
        output::time(approval.expires_at),
        escape(&describe(&approval.held)),
    ]
}

fn describe(Held { host, port, method, path, query, websocket }: &Held) -> String {
    let (Some(method), Some(path)) = (method, path) else {
        return format!("a connection to {host}:{port}");
    };
    let query = query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
    format!("{} {host}:{port}{path}{query}", if *websocket { "a WebSocket to" } else { method })
}

#[derive(clap::Args)]
pub(crate) struct Approve {
    /// As `warren approvals` shows it
    id: String,
    /// Also change the sandbox's policy, to allow this host, or this method and path, from now on
    #[arg(long)]
    always: bool,
}

impl Approve {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let decision = if self.always { ApprovalDecision::Always } else { ApprovalDecision::Once };
        decide(context, &self.id, decision).await
    }
}

pub(crate) async fn decide(context: &Context, id: &str, decision: ApprovalDecision) -> Result<()> {
    let request = context.connect().await?.request(Method::POST, &["approvals", id]).await?;
    let approval: Approval = request.json(&DecideApproval { decision }).read().await?;
    context.format.show_only_json(&approval)
}
