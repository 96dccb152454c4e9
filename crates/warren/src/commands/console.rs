//! `warren console`: opens the web console in a browser, signed in.
//!
//! The link holds a new key in its fragment, which a browser sends to no server. The page swaps
//! that key for another, so the link works once.

use std::env;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use reqwest::Url;
use serde_json::json;
use tokio::process::Command;
use tokio::time::{Instant, sleep};
use warren_client::{Client, code_of};
use warren_model::{Code, CreateKey, CreatedKey, Key};

use super::Context;
use crate::output::note;
use crate::signals::Signals;

/// A working day. The page's own key cannot outlast this one.
const SESSION_SECONDS: u32 = 12 * 60 * 60;
/// How long to wait for a browser to start and use the link.
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Console {
    /// Print the link, and open no browser
    #[arg(long)]
    print: bool,
}

impl Console {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let CreatedKey { info, key } = create_key(&client).await?;
        let mut link = client.endpoint().await?.url_and_key()?.0.clone();
        // The page's addresses are relative, so behind a prefix it needs the final slash.
        link.set_path(&format!("{}/", link.path().trim_end_matches('/')));
        link.set_fragment(Some(&format!("sign-in={}.{key}", info.id)));

        if let Some(browser) = browser().filter(|_| !self.print) {
            let opening = async { Ok(open(&browser, &link, &client, &info.id).await) };
            match Signals::catch()?.interrupt(opening).await? {
                Ok(()) => return Ok(()),
                Err(error) => note(format_args!("{error:#}; open this link yourself")),
            }
        }
        let described = json!({"link": link.as_str(), "expires_at": info.expires_at});
        context.format.show(&described, |_| link.to_string())
    }
}

/// Creates a session key with the same privileges as the caller's key.
async fn create_key(client: &Client) -> Result<CreatedKey> {
    let create = async |admin| {
        let create = CreateKey {
            name: Some("console-link".into()),
            admin: Some(admin),
            expires_in_s: Some(SESSION_SECONDS),
            session: Some(true),
            ..CreateKey::default()
        };
        client.post(&["keys"], &create).await?.read().await
    };
    match create(true).await {
        Err(error) if code_of(&error) == Some(Code::Forbidden) => create(false).await,
        created => created,
    }
    .context("cannot make a link; open the server's URL, and paste your key there")
}

/// `None` where there is no desktop, as over SSH.
fn browser() -> Option<String> {
    let set = |name| env::var(name).ok().filter(|value| !value.is_empty());
    set("BROWSER").or_else(|| set("WAYLAND_DISPLAY").or(set("DISPLAY")).map(|_| "xdg-open".into()))
}

/// Any user can read a process's arguments, so the browser gets a private file that redirects to
/// the link. The file is deleted once the link has been used.
async fn open(browser: &str, link: &Url, client: &Client, key_id: &str) -> Result<()> {
    let mut page = tempfile::Builder::new().prefix("warren-console-").suffix(".html").tempfile()?;
    // A URL holds no quote or angle bracket.
    let target = link.as_str().replace('&', "&amp;");
    write!(page, r#"<!doctype html><meta http-equiv="refresh" content="0; url={target}">"#)?;

    let mut command = Command::new(browser);
    command.arg(page.path()).env_remove("WARREN_API_KEY").process_group(0);
    let command = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = command.spawn().with_context(|| format!("cannot run {browser}"))?;
    let deadline = Instant::now() + TIMEOUT;
    while client.list::<Key>(&["keys"], &[]).await?.iter().any(|key| key.id == key_id) {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "{browser} failed ({status})");
        }
        ensure!(Instant::now() < deadline, "no browser has signed in");
        sleep(POLL).await;
    }
    Ok(())
}
