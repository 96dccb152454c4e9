//! What the gateway reads of git's protocol: which repository is asked for, and which refs a push
//! would change. Pure. The formats are those of gitprotocol-http(5) and gitprotocol-pack(5).

use std::io;

use gix_packetline::blocking_io::encode;
use gix_packetline::decode::{Stream, streaming};
use gix_packetline::{Channel, PacketLineRef};
use http::Method;

use crate::limits;
use crate::path::Path;
use crate::verdict::{Reason, Verdict};

const FETCH: &str = "git-upload-pack";
const PUSH: &str = "git-receive-pack";
/// Fits the smaller of git's two side bands.
const BAND_BYTES: usize = 995;

pub(crate) fn refused(why: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::GitRefused, why)
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Service<'a> {
    pub repository: &'a str,
    pub is_push: bool,
}

impl<'a> Service<'a> {
    fn new(repository: &'a str, name: &str) -> Option<Self> {
        [FETCH, PUSH].contains(&name).then_some(Self { repository, is_push: name == PUSH })
    }

    /// `None` unless the request is exactly one of the four that git makes.
    pub(crate) fn of_request(method: &Method, path: &'a str, query: Option<&str>) -> Option<Self> {
        let (repository, name) = match (method, query) {
            (&Method::GET, Some(query)) => {
                (path.strip_suffix("/info/refs")?, query.strip_prefix("service=")?)
            }
            (&Method::POST, None) => path.rsplit_once('/')?,
            _ => return None,
        };
        Self::new(repository, name)
    }

    /// `None` unless the command is exactly as git sends it over SSH.
    pub(crate) fn of_command(command: &'a [u8]) -> Option<Self> {
        let (name, quoted) = str::from_utf8(command).ok()?.split_once(' ')?;
        Self::new(quoted.strip_prefix('\'')?.strip_suffix('\'')?, name)
    }
}

/// Whether any server might take the path for git's, in either of its HTTP protocols.
pub(crate) fn may_be_gits(path: &Path) -> bool {
    // The dumb protocol reads a repository's files, and its path need not end in `.git`.
    let is_file = |pair: &[String]| match (&*pair[0], &*pair[1]) {
        ("info", "refs") | (_, "packed-refs") | ("objects", "info" | "pack") => true,
        (folder, name) => folder == "objects" && name.len() == 2,
    };
    path.segments().map_or(true, |segments| {
        segments.iter().any(|it| it.ends_with(".git") || it.contains(FETCH) || it.contains(PUSH))
            || segments.windows(2).any(is_file)
    })
}

/// Whether the body of a request to Git LFS's batch API surely asks only to download.
pub(crate) fn is_lfs_download(body: &[u8]) -> bool {
    /// Refuses the field twice. Some servers also take it in any case.
    #[derive(serde::Deserialize)]
    struct Batch {
        operation: String,
        #[serde(flatten)]
        others: serde_json::Map<String, serde_json::Value>,
    }
    serde_json::from_slice(body).is_ok_and(|Batch { operation, others }| {
        operation == "download" && !others.keys().any(|it| it.eq_ignore_ascii_case("operation"))
    })
}

/// The repository, if the path is surely one of Git LFS's.
pub(crate) fn lfs_repository(path: &Path) -> Option<&str> {
    let is_plain = |it: &[String]| !it.iter().any(|it| it.contains(FETCH) || it.contains(PUSH));
    let (repository, _) = path.as_str().split_once("/info/lfs/")?;
    path.segments().is_ok_and(is_plain).then_some(repository)
}

/// The rules of git-check-ref-format(1), for a name under `refs/`.
pub(crate) fn is_ref_name(name: &str) -> bool {
    let is_part =
        |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.starts_with("refs/")
        && name.split('/').all(is_part)
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Update {
    pub name: String,
    pub deletes: bool,
}

/// The commands with which a push begins. It is fed all that the client has sent, as that grows.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Push {
    pub updates: Vec<Update>,
    capabilities: Vec<String>,
    is_signed: bool,
    parsed_bytes: usize,
}

impl Push {
    /// Returns whether `sent` holds all the commands.
    pub(crate) fn read(&mut self, sent: &[u8]) -> Result<bool, Verdict> {
        let malformed = || refused("the push is not in git's protocol");
        loop {
            if self.parsed_bytes > limits::PUSH_BYTES {
                return Err(refused("the push changes too many refs at once"));
            }
            let Stream::Complete { line, bytes_consumed } =
                streaming(&sent[self.parsed_bytes..]).map_err(|_| malformed())?
            else {
                return Ok(false);
            };
            self.parsed_bytes += bytes_consumed;
            match line {
                PacketLineRef::Flush => return Ok(true),
                PacketLineRef::Data(line) => self.read_line(line).ok_or_else(malformed)?,
                _ => return Err(malformed()),
            }
        }
    }

    fn read_line(&mut self, line: &[u8]) -> Option<()> {
        let line = str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line)).ok()?;
        // git takes capabilities from any line, not only from the first.
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        for known in ["side-band", "side-band-64k", "push-options"] {
            if capabilities.contains(known) && !self.has(known) {
                self.capabilities.push(known.into());
            }
        }
        let is_id = |id: &str| {
            matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_id(id) => {}
            ["push-cert"] => self.is_signed = true,
            [old, new, name] if is_id(old) && is_id(new) && is_ref_name(name) => {
                // A server of SHA-1 ids must not read another id than we do.
                let deletes = new[..40].bytes().all(|byte| byte == b'0');
                self.updates.push(Update { name: name.into(), deletes });
            }
            _ if self.is_signed => {}
            _ => return None,
        }
        Some(())
    }

    fn has(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|own| own == capability)
    }

    /// `None` if the push may go on. Otherwise the verdict, and the reply that makes git print it.
    pub(crate) fn refusal(
        &self,
        objection: impl Fn(&Update) -> Option<String>,
    ) -> Option<(Verdict, Vec<u8>)> {
        let general = match self {
            // Its commands are in the certificate, which servers parse in their own ways.
            Self { is_signed: true, .. } => Some("the sandbox may not sign a push"),
            // GitLab's can merge into a branch that is not granted.
            _ if self.has("push-options") => Some("the sandbox may not send push options"),
            _ => None,
        };
        let objection = |update: &Update| general.map(Into::into).or_else(|| objection(update));
        let first =
            self.updates.iter().find_map(|it| Some(format!("{}: {}", it.name, objection(it)?)));
        let verdict = refused(first.or(general.map(Into::into))?);
        let others = || "refused with the rest of this push".to_owned();
        let report = self.report(|update| refused(objection(update).unwrap_or_else(others)).detail);
        Some((verdict, report.unwrap_or_default()))
    }

    fn report(&self, why: impl Fn(&Update) -> String) -> io::Result<Vec<u8>> {
        let mut report = Vec::new();
        encode::text_to_write(b"unpack ok", &mut report)?;
        for update in &self.updates {
            let line = format!("ng {} {}", update.name, why(update));
            encode::text_to_write(line.as_bytes(), &mut report)?;
        }
        encode::flush_to_write(&mut report)?;
        if !self.has("side-band") {
            return Ok(report);
        }
        let mut banded = Vec::new();
        for piece in report.chunks(BAND_BYTES) {
            encode::band_to_write(Channel::Data, piece, &mut banded)?;
        }
        encode::flush_to_write(&mut banded).map(|_| banded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(lines: &[&str]) -> Result<Push, Verdict> {
        let ids = |line: &&str| line.replace('A', &"a".repeat(40)).replace('Z', &"0".repeat(40));
        let framed = lines.iter().map(ids).map(|line| format!("{:04x}{line}", line.len() + 4));
        let mut push = Push::default();
        assert!(push.read(format!("{}0000PACK", String::from_iter(framed)).as_bytes())?);
        Ok(push)
    }

    #[test]
    fn every_command_of_a_push_is_read() {
        let lines = ["shallow A\n", "Z A refs/heads/a\0 report-status", "A Z refs/tags/b\n"];
        let updates = push(&lines).unwrap().updates.into_iter().map(|it| (it.name, it.deletes));
        let expected = [("refs/heads/a".to_owned(), false), ("refs/tags/b".to_owned(), true)];
        assert_eq!(Vec::from_iter(updates), expected);
    }

    #[test]
    fn what_git_would_not_send_is_refused() {
        for line in ["A A refs/heads/a/../main", "A A HEAD", "A A refs/a refs/b", "A refs/a", "x"] {
            assert!(push(&["A A refs/heads/a", line]).is_err(), "{line}");
        }
        for lines in [["push-cert\0", "A A refs/a\n"], ["A A refs/a", "A A refs/b\0push-options"]] {
            assert!(push(&lines).unwrap().refusal(|_| None).is_some(), "{lines:?}");
        }
        assert!(push(&["A A refs/a"]).unwrap().refusal(|_| None).is_none());
    }
}
