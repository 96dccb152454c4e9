//! The `git` grants of a policy.

use warren_model::GitGrant;

use super::check::{is_short_text, named_host, require};
use super::entry::Entry;
use crate::git::{Update, is_ref_name};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub(super) host: Entry,
    /// Without a leading `/` or a trailing `.git`. Its last part may be `*`.
    repository: String,
    push: Vec<String>,
    delete: bool,
}

fn bare(repository: &str) -> &str {
    let repository = repository.strip_prefix('/').unwrap_or(repository);
    repository.strip_suffix(".git").unwrap_or(repository)
}

/// Whether no server or shell can take this part of a path for anything else.
fn is_plain(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('-')
        && !part.ends_with('.')
        && part
            .replace("%20", "")
            .bytes()
            .all(|it| it.is_ascii_alphanumeric() || b"-_.~+@".contains(&it))
}

impl Rule {
    pub(super) fn check(grant: &GitGrant) -> Result<Self, String> {
        let (repository, push) = (bare(&grant.repository), grant.push.clone());
        let mut parts = repository.rsplit('/');
        let is_path = parts.next().is_some_and(|last| last == "*" || is_plain(last));
        require(
            is_path && parts.all(is_plain) && is_short_text(repository),
            "repository must be a path on the host, as in team/app or team/*",
        )?;
        let is_pattern =
            |it: &&String| it.matches('*').count() < 2 && is_ref_name(&it.replace('*', "x"));
        if let Some(odd) = push.iter().find(|it| !is_pattern(it)) {
            return Err(format!(
                "push takes whole refs with up to one '*', as in refs/heads/agent/*, not {odd:?}"
            ));
        }
        require(!grant.delete || !push.is_empty(), "delete needs the refs, in push")?;
        let host = named_host(&grant.host)?;
        Ok(Self { host, repository: repository.into(), push, delete: grant.delete })
    }

    pub(super) fn covers(&self, repository: &str) -> bool {
        match self.repository.strip_suffix('*') {
            Some(parent) => bare(repository).strip_prefix(parent).is_some_and(is_plain),
            None => bare(repository) == self.repository,
        }
    }

    pub(super) fn is_within(&self, wider: &Self) -> bool {
        self.host == wider.host
            && (self.repository == wider.repository || wider.covers(&self.repository))
            && self.push.iter().all(|own| wider.takes(own))
            && self.delete <= wider.delete
    }

    /// As in git's refspecs, a `*` also matches `/`.
    fn takes(&self, name: &str) -> bool {
        self.push.iter().any(|pattern| match pattern.split_once('*') {
            Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => name == pattern,
        })
    }
}

/// All the grants for one repository.
pub(crate) struct Repository(pub(super) Vec<Rule>);

impl Repository {
    pub(crate) fn is_writable(&self) -> bool {
        self.0.iter().any(|rule| !rule.push.is_empty())
    }

    /// Why the update is not granted.
    pub(crate) fn objection(&self, update: &Update) -> Option<String> {
        let mut taking = self.0.iter().filter(|rule| rule.takes(&update.name)).peekable();
        if taking.peek().is_none() {
            let patterns = Vec::from_iter(self.0.iter().flat_map(|rule| rule.push.clone()));
            Some(format!("the sandbox may push only to {}", patterns.join(", ")))
        } else if update.deletes && !taking.any(|rule| rule.delete) {
            Some("the sandbox may not delete a ref".into())
        } else {
            None
        }
    }
}
