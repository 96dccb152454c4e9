//! Permission to reach one target, and what its requests may do.

use std::sync::Arc;

use warren_model::RequestAction;

use super::entry::Entry;
use super::filter::Request;
use super::git::Repository;
use super::injection::Injection;
use super::{git, requests};
use crate::verdict::{Reason, Verdict};

/// How much of a connection the gateway inspects, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Handling {
    /// No inspection: the policy allows the address itself.
    Relay,
    /// Like `Relay`, but SNI and `Host` may not name a host that the policy restricts.
    Screen,
    /// Like `Terminate`, but TLS is not terminated: only its SNI is checked.
    Passthrough,
    /// TLS is terminated, and each HTTP request checked.
    Terminate,
    /// The gateway logs in for the guest.
    Postgres,
    Ssh,
}

#[derive(Clone, Debug)]
pub(crate) struct Grant {
    pub entry: Entry,
    pub handling: Handling,
    /// Whether a person must approve.
    pub asks: bool,
    /// The `inject` rules for the host on any port, in order of precedence.
    pub injections: Vec<Arc<Injection>>,
    /// The `requests` rules for the host on any port, each with its place in the policy.
    pub requests: Vec<(usize, Arc<requests::Rule>)>,
    pub git: Vec<git::Rule>,
    /// The named entries that the connection is screened for.
    pub screened_for: Arc<Vec<Entry>>,
}

impl Grant {
    /// Whether the host has `requests` or `git` rules, so that nothing may pass uninspected.
    pub(crate) fn is_guarded(&self) -> bool {
        !self.requests.is_empty() || !self.git.is_empty()
    }

    pub(crate) fn is_screened(&self) -> bool {
        self.handling <= Handling::Passthrough && !self.screened_for.is_empty()
    }

    /// Whether a connection opened under this grant may stay open under `new`. It may not if `new`
    /// is stricter in any way, or drops an `inject` rule that may have authenticated it.
    pub(crate) fn survives(&self, new: &Grant) -> bool {
        let mut old_rules = self.requests.iter().map(|(_, rule)| rule).peekable();
        let only_adds_allows = new.requests.iter().all(|(_, rule)| {
            old_rules.next_if_eq(&rule).is_some() || rule.action == RequestAction::Allow
        }) && old_rules.next().is_none();
        let keeps_git = self.git.iter().all(|rule| new.git.contains(rule));
        let is_screened_alike = new.screened_for.iter().all(|it| self.screened_for.contains(it));

        new.handling <= self.handling
            && new.asks <= self.asks
            && self.injections.iter().all(|rule| new.injections.contains(rule))
            && (new.requests.is_empty() || (!self.requests.is_empty() && only_adds_allows))
            && (new.git.is_empty() || (!self.git.is_empty() && keeps_git))
            && (!new.is_screened() || self.handling > Handling::Passthrough || is_screened_alike)
    }

    /// Applies the `requests` rules. Returns the place of the rule, if that says to ask.
    pub(crate) fn decide_request(
        &self,
        port: u16,
        request: &Request,
    ) -> Result<Option<usize>, Verdict> {
        let mut rules = self.requests.iter().filter(|(_, rule)| rule.host.covers_port(port));
        let what = || format!("{} {}", request.method, request.path.as_str());
        let Some((at, rule)) = rules.clone().find(|(_, rule)| rule.matches(request)) else {
            let why = match rules.find_map(|(_, rule)| rule.filter.near_miss(request)) {
                _ if self.requests.is_empty() => return Ok(None),
                Some(near_miss) => format!("{near_miss}, so no rule allows"),
                None if request.is_websocket => {
                    "no rule for all methods allows the WebSocket".into()
                }
                None => "no rule allows".into(),
            };
            return Err(Verdict::new(Reason::NotAllowed, format!("{why} {}", what())));
        };
        match rule.action {
            RequestAction::Allow => Ok(None),
            RequestAction::Ask => Ok(Some(*at)),
            RequestAction::Deny => {
                let verdict = Verdict::new(Reason::Denied, format!("a rule denies {}", what()));
                Err(verdict.by(format_args!("requests[{at}]")))
            }
        }
    }

    /// The grants for a repository of a host that has `git` rules.
    pub(crate) fn repository(
        &self,
        port: u16,
        name: &str,
        push: bool,
    ) -> Result<Repository, Verdict> {
        let covers = |rule: &&git::Rule| rule.host.covers_port(port) && rule.covers(name);
        let repository = Repository(self.git.iter().filter(covers).cloned().collect());
        let why = match &repository.0[..] {
            [] => "has no grant for",
            _ if push && !repository.is_writable() => "may only read",
            _ => return Ok(repository),
        };
        Err(Verdict::new(Reason::GitRefused, format!("the sandbox {why} the repository {name}")))
    }
}
