//! Finding, or starting, the server of a data directory, and getting a key to it.
//!
//! Root reads both from the directory. Anyone else runs the hidden command `local-grant` through
//! sudo, and keeps its answer for as long as that server's process lives.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use warren_client::{Endpoint, parse_url};
use warren_control::{DataDir, Role};
use warren_model::{CreateKey, CreatedKey};

use crate::host::detached;
use crate::host::server_info::ServerInfo;
use crate::host::setup_lock::SetupLock;
use crate::host::sudo::{self, KEPT_KEY, Password};
use crate::output::{note, print};
use crate::progress::Progress;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum IfAbsent {
    Start,
    /// Also asks for no password: it is for the middle of a command.
    Fail,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub server: ServerInfo,
    pub key: String,
}

impl Grant {
    pub(crate) async fn obtain(data_dir: &DataDir, if_absent: IfAbsent) -> Result<Self> {
        if sudo::is_root() {
            return Self::for_root(data_dir, if_absent).await;
        }
        let kept = match Self::kept(data_dir) {
            Some(kept) if kept.works().await => return Ok(kept),
            stale => stale,
        };
        let grant = Self::through_sudo(data_dir, if_absent, kept).await?;
        if let Err(error) = grant.keep(data_dir) {
            note(format_args!("cannot keep your key, so each command will need sudo: {error:#}"));
        }
        Ok(grant)
    }

    pub(crate) fn endpoint(&self) -> Result<Endpoint> {
        Endpoint::local(parse_url(&self.server.url)?, &self.key)
    }

    async fn for_root(data_dir: &DataDir, if_absent: IfAbsent) -> Result<Self> {
        ensure!(
            data_dir.role()? != Role::Node,
            "this machine is a node, and has no API; set WARREN_URL and WARREN_API_KEY"
        );
        let server = match ServerInfo::live(data_dir) {
            Some(server) => server,
            None => {
                ensure!(if_absent == IfAbsent::Start, "the local server has stopped");
                start(data_dir).await.context("cannot start the local server")?
            }
        };
        let path = data_dir.admin_key();
        let key =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { server, key: key.trim().to_owned() })
    }

    async fn through_sudo(
        data_dir: &DataDir,
        if_absent: IfAbsent,
        kept: Option<Self>,
    ) -> Result<Self> {
        let (password, argument, messages) = match if_absent {
            IfAbsent::Start => (Password::MayAsk, "start", Stdio::inherit()),
            IfAbsent::Fail => (Password::NeverAsk, "fail", Stdio::null()),
        };
        let offer = kept.map(|kept| (KEPT_KEY.into(), kept.key.into()));
        let mut sudo =
            tokio::process::Command::from(sudo::command(password, offer.into_iter().collect())?);
        sudo.args(["local-grant", argument, "--data-dir"]).arg(data_dir.path());
        let running =
            sudo.stdout(Stdio::piped()).stderr(messages).spawn().context(sudo::UNAVAILABLE)?;
        let answer = running.wait_with_output().await?;
        ensure!(
            answer.status.success(),
            "cannot reach the local server through sudo; to use another, set WARREN_URL and WARREN_API_KEY"
        );
        Ok(serde_json::from_slice(&answer.stdout)?)
    }

    /// Whether the key is accepted. It is sent only if the server that granted it is still running.
    async fn works(&self) -> bool {
        let ask = async { self.endpoint()?.request(Method::GET, &["projects"])?.send().await };
        self.server.is_live() && ask.await.is_ok()
    }

    fn kept(data_dir: &DataDir) -> Option<Self> {
        serde_json::from_slice(&fs::read(state_file(data_dir).ok()?).ok()?).ok()
    }

    fn keep(&self, data_dir: &DataDir) -> Result<()> {
        let path = state_file(data_dir)?;
        let folder = path.parent().unwrap_or(&path);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(|| folder.display().to_string())?;
        // A temporary file has mode 0600.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.persist(&path)?;
        Ok(())
    }
}

async fn start(data_dir: &DataDir) -> Result<ServerInfo> {
    let progress = Progress::new();
    let setup_lock = SetupLock::take(data_dir, &progress).await?;
    if let Some(server) = setup_lock.server {
        return Ok(server);
    }
    progress.step("Starting the local server (`warren down` stops it)");
    detached::start(data_dir, &progress).await
}

/// Root's side of [`Grant::obtain`]. The key is an admin's, since its holder can become root.
pub(crate) async fn print_grant(data_dir: &DataDir, if_absent: IfAbsent) -> Result<()> {
    let root = Grant::for_root(data_dir, if_absent).await?;
    let mut grant =
        Grant { server: root.server.clone(), key: env::var(KEPT_KEY).unwrap_or_default() };
    if grant.key.is_empty() || !grant.works().await {
        let name = format!("local-uid-{}", env::var("SUDO_UID").unwrap_or_default());
        let create = CreateKey { name: Some(name), admin: Some(true), ..CreateKey::default() };
        grant.key = root
            .endpoint()?
            .request(Method::POST, &["keys"])?
            .json(&create)
            .read::<CreatedKey>()
            .await?
            .key;
    }
    print(&serde_json::to_string(&grant)?)
}

fn state_file(data_dir: &DataDir) -> Result<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state =
        state.or_else(|| Some(env::home_dir()?.join(".local/state"))).context("HOME is not set")?;
    let name = hex::encode(&digest(&SHA256, data_dir.path().as_os_str().as_bytes()).as_ref()[..8]);
    Ok(state.join("warren").join(name).with_extension("json"))
}
