//! The URLs of `ADD`. They are fetched in a sandbox of the base template, so the gateway applies
//! the build's policy and secrets to them, and the stage's own image needs no program.

use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde::Serialize;
use warren_model::Result;
use warren_protocol::archive::{clean, split};

use super::state::{Builder, State};
use super::{Network, Process};
use crate::context::Item;
use crate::image::{digest_of, digits, verify};
use crate::streams::invalid;
use crate::{Base, Command, Config};

/// The template that downloads run in. It has curl and git.
const TEMPLATE: &str = "base";

/// Takes the path and the URL. Docker gives a download the mode 600.
const FETCH_FILE: &str = r#"umask 077
exec curl --fail --silent --show-error --location --globoff --proto =http,https --remote-time \
    --connect-timeout 30 --speed-time 60 --output "$1" --url "$2""#;

/// Takes the path, the URL, the ref, the expected commit prefix, and whether to keep `.git`.
const FETCH_REPOSITORY: &str = r#"set -e
export GIT_TERMINAL_PROMPT=0 GIT_HTTP_LOW_SPEED_LIMIT=1 GIT_HTTP_LOW_SPEED_TIME=60
git -c init.defaultBranch=main init --quiet "$1"
cd "$1"
git remote add -- origin "$2"
git fetch --quiet --depth 1 -- origin "$3"
git checkout --quiet FETCH_HEAD
commit=$(git rev-parse HEAD)
case " $commit $(git rev-parse FETCH_HEAD)" in
    *" $4"*) ;;
    *) echo "the commit is $commit, and --checksum says $4" >&2; exit 1 ;;
esac
git submodule --quiet update --init --recursive --depth 1
"$5" || find . -name .git -prune -exec rm -rf {} +"#;

#[derive(Serialize)]
pub(super) enum Download {
    File { url: String, name: Vec<u8>, checksum: Option<String> },
    Repository { url: String, reference: String, folder: String, commit: String, keep_git: bool },
}

impl Download {
    /// Its errors do not quote the URL, which may hold a password.
    pub(super) fn new(text: &str, checksum: Option<&str>, keep_git: bool) -> Result<Self> {
        if text.starts_with("git@") || text.starts_with("ssh://") {
            return Err(invalid(
                "a sandbox is given no SSH key; use the repository's https:// URL, with an \
                 `inject` rule if it is private",
            ));
        }
        let mut url = Url::parse(text).map_err(|error| invalid(format!("its URL: {error}")))?;
        if url.scheme() != "git" && !url.path().ends_with(".git") {
            checksum.map(digits).transpose()?;
            let path = clean(&Vec::from_iter(percent_decode_str(url.path())));
            let name = if path.is_empty() { b"__unnamed__" } else { split(&path).1 };
            return Ok(Self::File {
                url: url.into(),
                name: name.into(),
                checksum: checksum.map(Into::into),
            });
        }
        let fragment = percent_decode_str(url.fragment().unwrap_or_default()).decode_utf8_lossy();
        let (reference, folder) = fragment.split_once(':').unwrap_or((&fragment, ""));
        let (mut reference, mut folder) = (reference.to_owned(), folder.to_owned());
        for (key, value) in url.query_pairs() {
            match &*key {
                "ref" => reference = value.into(),
                "branch" => reference = format!("refs/heads/{value}"),
                "tag" => reference = format!("refs/tags/{value}"),
                "subdir" => folder = value.into(),
                _ => {
                    return Err(invalid(format!(
                        "a repository's URL takes ref, branch, tag and subdir, not {key:?}"
                    )));
                }
            }
        }
        let commit = checksum.unwrap_or_default().to_ascii_lowercase();
        if commit.len() > 64 || !commit.chars().all(|it| it.is_ascii_hexdigit()) {
            return Err(invalid("a repository's --checksum is a commit's id, or the start of one"));
        }
        url.set_fragment(None);
        url.set_query(None);
        let reference = if reference.is_empty() { "HEAD".into() } else { reference };
        Ok(Self::Repository { url: url.into(), reference, folder, commit, keep_git })
    }

    fn command(&self, path: &str) -> Command {
        let (script, arguments): (_, &[&str]) = match self {
            Self::File { url, .. } => (FETCH_FILE, &[url]),
            Self::Repository { url, reference, commit, keep_git, .. } => (
                FETCH_REPOSITORY,
                &[url, reference, commit, if *keep_git { "true" } else { "false" }],
            ),
        };
        let argv = ["/bin/sh", "-c", script, "download", path].into_iter();
        Command::Exec(argv.chain(arguments.iter().copied()).map(String::from).collect())
    }
}

impl Builder<'_> {
    pub(super) async fn download(
        &self,
        state: &mut State,
        downloads: Vec<Download>,
    ) -> Result<Vec<Item>> {
        if downloads.is_empty() {
            return Ok(Vec::new());
        }
        let base = self.origin(state, &Base::Template(TEMPLATE.into())).await?;
        let mut sandbox = self.backend.launch(&base, Network::Allowed).await?;
        let (mut items, mut room) = (Vec::new(), self.options.disk_bytes);
        for (index, download) in downloads.iter().enumerate() {
            let path = format!("/download-{index}");
            let process = Process::of(&download.command(&path), &Config::default());
            self.execute(&mut *sandbox, &process, "the download").await??;
            let files = self.open(self.export(&mut *sandbox, &path, &mut room).await?).await?;
            items.push(match download {
                Download::File { name, checksum, .. } => {
                    let content = files.file(&path)?;
                    if let Some(expected) = checksum {
                        verify("the download", expected, &digest_of(content).await?)?;
                    }
                    files.named(&path, name)?
                }
                Download::Repository { folder, .. } => {
                    let item = files.named(&format!("{path}/{folder}"), b"").ok();
                    item.filter(Item::is_directory).ok_or_else(|| {
                        invalid(format!("the repository has no folder {folder:?}"))
                    })?
                }
            });
        }
        Ok(items)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_fetched_at_its_reference_and_checked_against_its_commit() {
        let folder = tempfile::tempdir().unwrap();
        let run = |argv: &[&str]| {
            let mut command = std::process::Command::new(argv[0]);
            command.args(&argv[1..]).current_dir(&folder).env("GIT_CONFIG_GLOBAL", "/dev/null");
            let output = command.output().unwrap();
            output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
        };
        let script =
            "git init -q source; cd source; git config user.name n; git config user.email e
            git commit -qm one --allow-empty; git tag -am one v1; git rev-parse --short HEAD
            git commit -qm two --allow-empty";
        let tagged = run(&["sh", "-ec", script]).unwrap();
        let fetches = |path, suffix, keep_git| {
            let url = format!("https://example.com/a.git{suffix}");
            let mut download = Download::new(&url, Some(tagged.trim()), keep_git).unwrap();
            if let Download::Repository { url, .. } = &mut download {
                assert_eq!(url, "https://example.com/a.git");
                *url = folder.path().join("source").display().to_string();
            }
            let argv = Config::default().argv(&download.command(path));
            run(&Vec::from_iter(argv.iter().map(String::as_str)))?;
            Some(folder.path().join(path).join(".git").exists())
        };
        assert_eq!(fetches("a", "#v1", false), Some(false));
        assert_eq!(fetches("b", "?tag=v1", true), Some(true));
        assert_eq!(fetches("c", "", true), None);
        assert_eq!(fetches("d", "#--all", true), None);
    }
}
