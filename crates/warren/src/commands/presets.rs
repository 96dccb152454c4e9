//! `--allow @python`, `@node` and `@debian`: the package sources that this machine's own clients
//! use, and the settings that make a sandbox use the same. Credentials in their URLs are dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Method, Url};
use serde::Deserialize;
use serde_json::json;
use warren_client::Client;
use warren_model::{ExecResult, Options};

use crate::output::note;

/// Asks pip itself, which merges its files and variables, and knows where its index keeps files.
const ASK_PIP: &str = r#"
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command("install").parse_args([])
print(json.dumps({"index": options.index_url, "extra": options.extra_index_urls,
                  "files": PyPI.file_storage_domain}))
"#;

/// Points the guest's Debian sources at a mirror, keeping their suites. `$1` is the archive, and
/// `$2` its security updates.
const REPOINT_APT: &str = r#"
for file in /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources; do
    [ -f "$file" ] || continue
    sed -i -E -e "s,https?://[^ ]+/debian/?( |\$),$1\\1," -e "s,https?://[^ ]+/debian-security/?( |\$),$2\\1," "$file"
done
"#;

#[derive(Default)]
pub(super) struct Mirrors {
    /// The mirrors' hosts, as `allow` entries.
    pub hosts: BTreeSet<String>,
    pub env: BTreeMap<String, String>,
    /// Debian's archive, and its security updates.
    apt: Option<[String; 2]>,
}

impl Mirrors {
    pub(super) fn add(&mut self, preset: &str) -> Result<()> {
        match preset {
            "python" => self.add_python(),
            "node" => {
                let registry = self.admit(ask("npm", &["config", "get", "registry"])?.trim())?;
                self.env.insert("NPM_CONFIG_REGISTRY".into(), registry);
                Ok(())
            }
            "debian" => self.add_debian(),
            _ => bail!("the presets are @python, @node and @debian"),
        }
    }

    fn add_python(&mut self) -> Result<()> {
        #[derive(Deserialize)]
        struct Pip {
            index: String,
            extra: Vec<String>,
            files: String,
        }
        // Drop the working directory from `sys.path`, so that its files are never run.
        let script = format!("import sys\nsys.path = [path for path in sys.path if path]{ASK_PIP}");
        let pip: Pip =
            serde_json::from_str(&ask("python3", &["-c", &script]).context("it needs pip")?)?;
        let index = self.admit(&pip.index)?;
        let extra = pip.extra.iter().map(|url| self.admit(url)).collect::<Result<Vec<_>>>()?;
        self.env.insert("PIP_INDEX_URL".into(), index);
        if !extra.is_empty() {
            self.env.insert("PIP_EXTRA_INDEX_URL".into(), extra.join(" "));
        }
        // Many mirrors serve only the index, and link to the original files.
        self.hosts.insert(pip.files);
        Ok(())
    }

    fn add_debian(&mut self) -> Result<()> {
        let sources =
            ask("apt-get", &["indextargets", "--no-release-info", "--format", "$(REPO_URI)"])?;
        let ending = |folder| {
            sources
                .lines()
                .map(|url| url.trim_end_matches('/'))
                .find(|url| url.starts_with("http") && url.ends_with(folder))
        };
        let archive = ending("/debian").context(
            "no source of this machine's apt ends in /debian; allow your mirror by name",
        )?;
        let security =
            ending("/debian-security").map_or_else(|| format!("{archive}-security"), str::to_owned);
        let urls = [self.admit(archive)?, self.admit(&security)?];
        let is_plain = |url: &String| !url.contains([',', '&', '\\']);
        ensure!(urls.iter().all(is_plain), "the URL of apt's mirror holds `,`, `&` or `\\`");
        self.apt = Some(urls);
        Ok(())
    }

    /// Allows the URL's host, and returns the URL as a guest may see it.
    fn admit(&mut self, url: &str) -> Result<String> {
        // Errors must not quote the URL, which may hold a password.
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("one of its sources is not an HTTP or HTTPS URL")?;
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let host = format!("{}{port}", url.host_str().unwrap_or_default());
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            note(format_args!(
                "the credentials for {host} stay out of the sandbox; to send them, store a secret and add an `inject` rule"
            ));
        }
        self.hosts.insert(host.clone());
        Ok(format!("{}://{host}{}", url.scheme(), url.path()))
    }

    pub(super) async fn apply(&self, client: &Client, sandbox: &str) -> Result<()> {
        if !self.env.is_empty() {
            let options = Options {
                env: Some(warren_model::setting(self.env.clone())),
                ..Options::default()
            };
            client
                .request(Method::PATCH, &["sandboxes", sandbox])
                .await?
                .json(&options)
                .send()
                .await?;
        }
        if let Some([archive, security]) = &self.apt {
            let exec =
                json!({"cmd": ["sh", "-ec", REPOINT_APT, "sh", archive, security], "user": "root"});
            let done: ExecResult =
                client.post(&["sandboxes", sandbox, "exec"], &exec).await?.read().await?;
            ensure!(
                done.exit_code == 0,
                "cannot point the apt of sandbox {sandbox} at {archive}: {}",
                done.stderr.trim()
            );
        }
        Ok(())
    }
}

fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}, which says what hosts to allow; install it, or allow them by name"))?;
    ensure!(
        output.status.success(),
        "{program} would not give its settings ({}); allow its hosts by name",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirrors_credentials_reach_neither_the_policy_nor_the_guest() {
        let mut mirrors = Mirrors::default();
        let url =
            mirrors.admit("https://me:hidden@mirror.example.com:8443/simple/?key=hidden").unwrap();
        assert_eq!(url, "https://mirror.example.com:8443/simple/");
        assert_eq!(Vec::from_iter(mirrors.hosts), ["mirror.example.com:8443"]);
    }
}
