//! Changes to a policy: whether one only narrows it, and the one that approves a request for good.

use warren_model::{Held, Policy, RequestAction, RequestRule};

use super::check::require;
use super::entry::Entry;
use super::filter::Request;
use super::rules::Rules;
use crate::name::Target;
use crate::path::Path;

fn all_within(inner: &[Entry], outer: &[Entry]) -> bool {
    inner.iter().all(|entry| outer.iter().any(|wider| entry.covers_within(wider)))
}

fn share_a_host(one: &Entry, other: &Entry) -> bool {
    one.without_port().overlaps(other)
}

impl Rules {
    /// Whether this grants nothing that `old` does not. Conservative: it may return false where
    /// only several old entries together cover a new one.
    pub fn narrows(&self, old: &Rules) -> bool {
        // The rules must keep their order, which sets the precedence among rules for one header.
        let mut old_rules = old.inject.iter();
        let is_closed = self.allow.is_empty() && self.ask.is_empty();
        let keeps_asking = |ask: &Entry| {
            self.ask.contains(ask) || self.deny.iter().any(|deny| ask.covers_within(deny))
        };
        self.allow.iter().all(|entry| old.allows_all_of(entry))
            && self.ask.iter().all(|entry| old.asks_or_allows_all_of(entry))
            && all_within(&old.deny, &self.deny)
            && all_within(&self.passthrough, &old.passthrough)
            && self.inject.iter().all(|rule| old_rules.any(|old| old == rule))
            && (self.allow.is_empty() || old.ask.iter().all(keeps_asking))
            && (is_closed || (self.narrows_requests(old) && self.narrows_git(old)))
    }

    /// A narrower entry ranks higher, so it might outrank an `ask` that the wider one does not.
    fn allows_all_of(&self, entry: &Entry) -> bool {
        self.allow.iter().any(|wider| {
            let is_between = |ask: &Entry| (wider.rank()..entry.rank()).contains(&ask.rank());
            entry.opens_within(wider) && !self.ask.iter().any(is_between)
        })
    }

    /// A name without a port means every port in `ask`, but only the web's in `allow`.
    fn asks_or_allows_all_of(&self, entry: &Entry) -> bool {
        let allows = |wider: &Entry| {
            entry.opens_within(wider) && (entry.port.is_some() || !wider.is_named())
        };
        self.ask.iter().any(|wider| entry.covers_within(wider)) || self.allow.iter().any(allows)
    }

    /// Every old rule stays, in order. A new one denies, or is for a host that was unrestricted.
    fn narrows_requests(&self, old: &Rules) -> bool {
        let guarded = old.requests.iter().map(|it| &it.host);
        let guarded = guarded.chain(old.git.iter().map(|it| &it.host));
        let mut old_rules = old.requests.iter().peekable();
        self.requests.iter().all(|rule| {
            old_rules.next_if_eq(&rule).is_some()
                || rule.action == RequestAction::Deny
                || !guarded.clone().any(|host| share_a_host(host, &rule.host))
        }) && old_rules.next().is_none()
    }

    /// A host that lost its last grant would serve every repository.
    fn narrows_git(&self, old: &Rules) -> bool {
        old.git.iter().all(|old| self.git.iter().any(|rule| rule.host == old.host))
            && self.git.iter().all(|rule| {
                old.git.iter().any(|wider| rule.is_within(wider))
                    || !old.git.iter().any(|old| share_a_host(&old.host, &rule.host))
            })
    }

    /// Like [`Rules::narrows`], but for what a person may have approved for good.
    pub fn is_within_approvals_of(&self, bound: &Rules) -> bool {
        let mut unapproved = self.clone();
        let is_askable = |entry: &Entry| bound.ask.iter().any(|ask| entry.covers_within(ask));
        unapproved.allow.retain(|entry| !is_askable(entry));
        unapproved.ask.extend(bound.ask.iter().cloned());
        // An approval's rule stands right before the rule that asked.
        let mut is_before_ask = false;
        for (at, rule) in self.requests.iter().enumerate().rev() {
            if bound.requests.contains(rule) {
                is_before_ask = rule.action == RequestAction::Ask;
            } else if is_before_ask {
                unapproved.requests.remove(at);
            }
        }
        unapproved.narrows(bound)
    }

    /// The policy that lets `held` through without asking, and as little else as it can.
    pub fn approving(&self, held: &Held) -> Result<Policy, String> {
        let host = held.host.parse().map_err(|error| format!("its host is not valid: {error}"))?;
        let target = Target { host, port: held.port };
        let mut rules = self.clone();
        // With its port, the entry outranks every other `ask`, and those still hold for other ports.
        if self.asking(&target).is_some() {
            let (mut policy, exact) = (self.policy.clone(), target.to_string());
            let is_other = |other: &String| other.parse::<Entry>() != exact.parse();
            policy.ask.retain(is_other);
            policy.allow.retain(is_other);
            policy.allow.push(exact);
            rules = Rules::new(policy).map_err(|error| error.to_string())?;
        }
        let (Some(method), Some(path)) = (&held.method, &held.path) else {
            return Ok(rules.policy);
        };
        let request = Request {
            method: method.parse().map_err(|_| "its method is not valid")?,
            path: Path::new(path),
            is_websocket: held.websocket,
        };
        let asking = rules.decide(&target).and_then(|it| it.decide_request(held.port, &request));
        if let Some(at) = asking.map_err(|verdict| verdict.to_string())? {
            require(!held.websocket, "a rule that allows a WebSocket allows every method")?;
            let has_port = rules.requests[at].host.port.is_some();
            let rule = RequestRule {
                host: if has_port { target.to_string() } else { held.host.clone() },
                methods: Some(vec![method.clone()]),
                path_prefix: Some(path.clone()),
                action: RequestAction::Allow,
            };
            // Not first, so that the denials before the rule that asked still hold.
            rules.policy.requests.insert(at, rule);
        }
        Rules::new(rules.policy).map(|rules| rules.policy).map_err(|error| error.problem)
    }
}
