//! `warren network`, and the flags that give a new sandbox its policy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use reqwest::Method;
use warren_client::{Client, escape, patiently};
use warren_model::{CreateSandbox, Decision, NetworkLog, Policy, limits, word};

use super::presets::Mirrors;
use super::secrets::read_text;
use super::{Context, Pair};
use crate::output::{self, Format, note};

/// How many `--allow` flags are suggested at most.
const SUGGESTIONS: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Access {
    /// Let the sandbox reach a name, *.domain or address, with an optional :PORT; or the package
    /// sources that this machine uses: @python, @node or @debian
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// Hold each request to HOST until a person decides; see `warren approvals`
    #[arg(long, value_name = "HOST")]
    ask: Vec<String>,
    /// Refuse a host that --allow covers
    #[arg(long, value_name = "HOST")]
    deny: Vec<String>,
    /// Allow HOST, and send it a stored secret as a bearer token; the sandbox sees a placeholder
    #[arg(long = "secret", value_name = "NAME@HOST", value_parser = secret_and_host)]
    secrets: Vec<Pair>,
    /// A policy as JSON, to which those flags add
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

fn secret_and_host(text: &str) -> Result<Pair> {
    let (name, host) = text.split_once('@').context("write it as NAME@HOST")?;
    Ok((name.to_owned(), host.to_owned()))
}

impl Access {
    pub(super) fn resolve(&self) -> Result<(Policy, Mirrors)> {
        let mut policy = self.policy.as_deref().map(read_policy).transpose()?.unwrap_or_default();
        policy.ask.extend(self.ask.iter().cloned());
        policy.deny.extend(self.deny.iter().cloned());
        let mut mirrors = Mirrors::default();
        for entry in &self.allow {
            match entry.strip_prefix('@') {
                Some(preset) => {
                    mirrors.add(preset).with_context(|| format!("cannot use {entry}"))?
                }
                None => policy.allow.push(entry.clone()),
            }
        }
        policy.allow.extend(mirrors.hosts.iter().cloned());
        self.secrets.iter().for_each(|(name, host)| policy.send_secret(name, host));
        Ok((policy, mirrors))
    }

    /// Sets the policy and variables on `create`. Apply the returned mirrors once the sandbox runs.
    pub(super) fn grant(&self, create: &mut CreateSandbox) -> Result<Mirrors> {
        let (policy, mut mirrors) = self.resolve()?;
        create.network = Some(policy);
        let mut env = warren_model::setting(std::mem::take(&mut mirrors.env));
        env.extend(create.env.take().unwrap_or_default());
        create.env = Some(env).filter(|env| !BTreeMap::is_empty(env));
        Ok(mirrors)
    }
}

#[derive(clap::Subcommand)]
pub(crate) enum NetworkCommand {
    /// Replace what a sandbox may reach; with no flags, nothing
    #[command(
        after_help = "Example:\n  warren network set box --allow @python --secret example@api.example.com"
    )]
    Set {
        /// An id or a name
        sandbox: String,
        #[command(flatten)]
        access: Access,
        /// A whole policy, as JSON, with no other flag
        #[arg(long, value_name = "FILE", conflicts_with_all = ["allow", "ask", "deny", "secrets", "policy"])]
        file: Option<PathBuf>,
    },
    /// Show what the gateway allowed and refused
    Log {
        /// An id or a name
        sandbox: String,
        /// Go on printing decisions as they are made; with --json, one to a line
        #[arg(short, long)]
        follow: bool,
    },
}

impl NetworkCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Set { sandbox, access, file } => {
                let (mut policy, mirrors) = access.resolve()?;
                if let Some(file) = file {
                    policy = read_policy(&file)?;
                }
                let client = context.connect().await?;
                let request =
                    client.request(Method::PUT, &["sandboxes", &sandbox, "network"]).await?;
                let policy: Policy = request.json(&policy).read().await?;
                mirrors.apply(&client, &sandbox).await?;
                context.format.show_only_json(&policy)
            }
            Self::Log { sandbox, follow: true } => {
                follow(&context.connect().await?, &sandbox, context.format).await
            }
            Self::Log { sandbox, follow: false } => {
                let log = whole_log(&context.connect().await?, &sandbox).await?;
                note_missed(&log);
                context
                    .format
                    .show(&log, |log| log.items.iter().map(line).collect::<Vec<_>>().join("\n"))
            }
        }
    }
}

fn read_policy(file: &Path) -> Result<Policy> {
    let read = || {
        let text = read_text(File::open(file)?)?;
        anyhow::ensure!(text.trim_start().starts_with('{'), "a policy is a JSON object, in braces");
        Ok(serde_json::from_str(&text)?)
    };
    read().with_context(|| format!("cannot use {}", file.display()))
}

async fn page(
    client: &Client,
    sandbox: &str,
    cursor: Option<&str>,
    wait: &str,
) -> Result<NetworkLog> {
    let request = client.request(Method::GET, &["sandboxes", sandbox, "network", "log"]).await?;
    request
        .query(&[("limit", limits::PAGE_ITEMS.end())])
        .query(&[("cursor", cursor)])
        .header("prefer", wait)
        .read()
        .await
}

/// Fetches the whole log, which always fits in two pages.
async fn whole_log(client: &Client, sandbox: &str) -> Result<NetworkLog> {
    let mut log = page(client, sandbox, None, "wait=0").await?;
    if log.items.len() == *limits::PAGE_ITEMS.end() as usize {
        let rest = page(client, sandbox, Some(&log.next_cursor), "wait=0").await?;
        log.items.extend(rest.items);
        (log.next_cursor, log.missed) = (rest.next_cursor, log.missed + rest.missed);
    }
    Ok(log)
}

async fn follow(client: &Client, sandbox: &str, format: Format) -> Result<()> {
    let mut cursor = None;
    loop {
        let log = patiently(|| page(client, sandbox, cursor.as_deref(), "wait=25")).await?;
        note_missed(&log);
        for decision in &log.items {
            output::print(&match format {
                Format::Text => line(decision),
                Format::Json => output::json_line(decision)?,
            })?;
        }
        cursor = Some(log.next_cursor);
    }
}

fn note_missed(log: &NetworkLog) {
    if log.missed > 0 {
        note(format_args!("{} decisions before these are no longer kept", log.missed));
    }
}

fn line(decision: &Decision) -> String {
    let Decision { time, kind, host, port, reason, detail, .. } = decision;
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    let advice = decision
        .allow
        .as_ref()
        .map(|entry| format!("; it needs --allow {entry}"))
        .unwrap_or_default();
    let line = format!(
        "{}  {:10}  {:11}  {host}{port}  {detail}{advice}",
        output::time(*time),
        word(kind),
        word(reason)
    );
    escape(line.trim_end())
}

/// Tells the user which flags would have permitted what the sandbox was refused.
pub(super) async fn suggest_flags(client: &Client, sandbox: &str) -> Result<()> {
    let log = whole_log(client, sandbox).await?;
    let entries: BTreeSet<_> =
        log.items.into_iter().filter_map(|decision| decision.allow).collect();
    let flags: Vec<_> =
        entries.iter().take(SUGGESTIONS).map(|entry| format!("--allow {entry}")).collect();
    if !flags.is_empty() {
        note(format_args!(
            "the sandbox was refused network access; to permit it, add {}",
            flags.join(" ")
        ));
    }
    Ok(())
}
