//! A checked policy, and the decisions that follow from it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::entry::Hosts;
use super::{Entry, Injection, Policy, PolicyError};
use crate::limits;
use crate::name::{Host, Name, Target};
use crate::verdict::{Reason, Verdict};

/// A policy that has been checked. The default refuses everything.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    policy: Policy,
    allow: Vec<Entry>,
    deny: Vec<Entry>,
    passthrough: Vec<Entry>,
    /// Sorted by most specific host, then in the order written.
    inject: Vec<Arc<Injection>>,
}

/// How much of a connection the gateway inspects, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Handling {
    /// No inspection: the policy allows the address itself.
    Relay,
    /// Like `Terminate`, but TLS is not terminated: only its SNI is checked.
    Passthrough,
    /// TLS is terminated, and each HTTP request checked.
    Terminate,
    /// The gateway logs in for the guest.
    Postgres,
}

/// Permission to reach a target.
#[derive(Clone, Debug)]
pub(crate) struct Grant {
    pub entry: Entry,
    pub handling: Handling,
    /// The `inject` rules for the host on any port, in order of precedence.
    pub injections: Vec<Arc<Injection>>,
}

impl Grant {
    /// Whether a connection opened under this grant may stay open under `new`. It may not if `new`
    /// needs closer inspection, or drops an `inject` rule that may have authenticated it.
    pub(crate) fn survives(&self, new: &Grant) -> bool {
        new.handling <= self.handling
            && self.injections.iter().all(|rule| new.injections.contains(rule))
    }
}

impl Rules {
    /// Checks every entry. The error names the first one at fault.
    pub fn new(policy: Policy) -> Result<Self, PolicyError> {
        let entry = |text: &String| text.parse::<Entry>().map_err(|error| error.to_string());
        let allow =
            check_list("allow", &policy.allow, String::as_str, |text| match entry(text)? {
                Entry { hosts: Hosts::Range(IpNet::V6(_)), .. } => {
                    Err("guests have no IPv6".into())
                }
                entry => Ok(entry),
            })?;
        let deny = check_list("deny", &policy.deny, String::as_str, entry)?;
        let passthrough = check_list("passthrough", &policy.passthrough, String::as_str, |text| {
            Some(entry(text)?).filter(Entry::is_named).ok_or("give a name or *.domain".into())
        })?;
        let mut inject = check_list(
            "inject",
            &policy.inject,
            |rule| &rule.host,
            |rule| {
                let rule = Injection::check(rule)?;
                match passthrough.iter().find(|entry| entry.overlaps(&rule.host)) {
                    Some(entry) => {
                        Err(format!("nothing can be injected under passthrough {entry}"))
                    }
                    None => Ok(Arc::new(rule)),
                }
            },
        )?;
        inject.sort_by_key(|rule| Reverse(rule.host.specificity()));
        Ok(Self { policy, allow, deny, passthrough, inject })
    }
}

fn check_list<T, U>(
    list: &'static str,
    items: &[T],
    label: fn(&T) -> &str,
    check: impl Fn(&T) -> Result<U, String>,
) -> Result<Vec<U>, PolicyError> {
    let check_item = |(index, item)| {
        let checked = match index {
            ..limits::POLICY_ENTRIES => check(item),
            _ => Err(format!("a list has at most {} entries", limits::POLICY_ENTRIES)),
        };
        checked.map_err(|problem| {
            let entry = label(item).chars().take(limits::DETAIL_CHARS).collect();
            PolicyError { list, index, entry, problem }
        })
    };
    items.iter().enumerate().map(check_item).collect()
}

impl Rules {
    /// The document, as it was written.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The secrets that the policy uses, each with the hosts that it sends them to.
    pub fn secrets(&self) -> BTreeMap<&str, Vec<&Entry>> {
        let mut uses = BTreeMap::<_, Vec<_>>::new();
        for rule in &self.inject {
            for name in rule.secrets() {
                uses.entry(name).or_default().push(&rule.host);
            }
        }
        uses
    }

    /// The environment variables that the guest should get, with their placeholder values.
    pub fn placeholders(&self) -> BTreeMap<String, String> {
        let variables = self.policy.inject.iter().filter_map(|rule| rule.env.clone());
        variables.map(|name| (name.clone(), format!("warren-placeholder-{name}"))).collect()
    }

    /// Whether this grants nothing that `old` does not. Conservative: it may return false where
    /// only several old entries together cover a new one.
    pub fn narrows(&self, old: &Rules) -> bool {
        let all_within = |inner: &[Entry], outer: &[Entry], within: fn(&Entry, &Entry) -> bool| {
            inner.iter().all(|entry| outer.iter().any(|wider| within(entry, wider)))
        };
        // The rules must keep their order, which sets the precedence among rules for one header.
        let mut old_rules = old.inject.iter();
        all_within(&self.allow, &old.allow, Entry::opens_within)
            && all_within(&old.deny, &self.deny, Entry::covers_within)
            && all_within(&self.passthrough, &old.passthrough, Entry::covers_within)
            && self.inject.iter().all(|rule| old_rules.any(|old| old == rule))
    }

    /// A name resolves if it is allowed on some port. Returns an entry that allows it.
    pub(crate) fn decide_name(&self, name: &Name) -> Result<&Entry, Verdict> {
        let host = Host::Name(name.clone());
        let covers = |entry: &&Entry| entry.covers_host(&host);
        refuse_if(self.deny.iter().filter(covers).find(|entry| entry.port.is_none()))?;
        self.allow.iter().find(covers).ok_or_else(|| Verdict::not_allowed(name.to_string()))
    }

    pub(crate) fn decide(&self, target: &Target) -> Result<Grant, Verdict> {
        refuse_if(self.deny.iter().find(|entry| entry.covers(target)))?;
        // Prefer `*`: it allows the address anyway, so checking the name would protect nothing.
        let opening = self.allow.iter().filter(|entry| entry.opens(target));
        let entry = opening.min_by_key(|entry| entry.is_named());
        let entry = entry.ok_or_else(|| Verdict::not_allowed(target.entry()))?;

        let for_host = self.inject.iter().filter(|rule| rule.host.covers_host(&target.host));
        let injections: Vec<_> = for_host.cloned().collect();
        let handling = match injections.iter().find(|rule| rule.is_for(target)) {
            Some(rule) if rule.postgres().is_some() => Handling::Postgres,
            Some(_) => Handling::Terminate,
            None if !entry.is_named() => Handling::Relay,
            None if self.passthrough.iter().any(|name| name.covers(target)) => {
                Handling::Passthrough
            }
            None => Handling::Terminate,
        };
        Ok(Grant { entry: entry.clone(), handling, injections })
    }

    /// Denied ranges also apply to the address that an allowed name resolves to.
    pub(crate) fn decide_address(&self, address: IpAddr, port: u16) -> Result<(), Verdict> {
        refuse_if(self.deny.iter().find(|it| it.covers_address(address) && it.covers_port(port)))
    }
}

fn refuse_if(denial: Option<&Entry>) -> Result<(), Verdict> {
    match denial {
        Some(entry) => Err(Verdict::new(Reason::Denied, "the network policy denies it").by(entry)),
        None => Ok(()),
    }
}
