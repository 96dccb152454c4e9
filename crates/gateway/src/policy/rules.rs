//! A checked policy, and the decisions that follow from it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use warren_model::Policy;
use warren_model::limits::DEFAULT_ASK_TIMEOUT_S;

use super::check::{PolicyError, check_list};
use super::entry::{Entry, Hosts};
use super::grant::{Grant, Handling};
use super::injection::Injection;
use super::{git, requests};
use crate::aws;
use crate::name::{Host, Name, Target};
use crate::verdict::{Reason, Verdict};

/// A policy that has been checked. The default refuses everything.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub(super) policy: Policy,
    pub(super) allow: Vec<Entry>,
    pub(super) ask: Vec<Entry>,
    pub(super) deny: Vec<Entry>,
    pub(super) passthrough: Vec<Entry>,
    /// Sorted by most specific host, then in the order written.
    pub(super) inject: Vec<Arc<Injection>>,
    pub(super) requests: Vec<Arc<requests::Rule>>,
    pub(super) git: Vec<git::Rule>,
    /// The named hosts of `deny`, `ask`, `requests` and `git`, which no other address or name may
    /// lead to.
    restricted: Arc<Vec<Entry>>,
}

impl Rules {
    /// Checks every entry. The error names the first one at fault.
    pub fn new(policy: Policy) -> Result<Self, PolicyError> {
        let entry = |text: &String| text.parse::<Entry>().map_err(|error| error.to_string());
        let reachable = |text: &String| match entry(text)? {
            Entry { hosts: Hosts::Range(IpNet::V6(_)), .. } => Err("guests have no IPv6".into()),
            entry => Ok(entry),
        };
        let allow = check_list("allow", &policy.allow, String::as_str, reachable)?;
        let ask = check_list("ask", &policy.ask, String::as_str, reachable)?;
        let deny = check_list("deny", &policy.deny, String::as_str, entry)?;
        let passthrough = check_list("passthrough", &policy.passthrough, String::as_str, |text| {
            Some(entry(text)?).filter(Entry::is_named).ok_or("give a name or *.domain".into())
        })?;
        let inspectable = |host: &Entry, what| match passthrough.iter().find(|it| it.overlaps(host))
        {
            Some(entry) => Err(format!("nothing can be {what} under passthrough {entry}")),
            None => Ok(()),
        };
        let mut inject = check_list(
            "inject",
            &policy.inject,
            |it| &it.host,
            |rule| {
                let rule = Injection::check(rule)?;
                inspectable(&rule.host, "injected").map(|()| Arc::new(rule))
            },
        )?;
        inject.sort_by_key(|rule| Reverse(rule.host.specificity()));
        let requests = check_list(
            "requests",
            &policy.requests,
            |it| &it.host,
            |rule| {
                let rule = requests::Rule::check(rule)?;
                inspectable(&rule.host.without_port(), "checked").map(|()| Arc::new(rule))
            },
        )?;
        let git = check_list(
            "git",
            &policy.git,
            |it| &it.host,
            |grant| {
                let rule = git::Rule::check(grant)?;
                inspectable(&rule.host.without_port(), "checked").map(|()| rule)
            },
        )?;

        let guarded = requests.iter().map(|it| &it.host).chain(git.iter().map(|it| &it.host));
        let named = deny.iter().chain(&ask).filter(|entry| entry.is_named()).cloned();
        let restricted = Arc::new(named.chain(guarded.map(Entry::without_port)).collect());
        Ok(Self { policy, allow, ask, deny, passthrough, inject, requests, git, restricted })
    }

    /// The document, as it was written.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub(crate) fn ask_timeout(&self) -> Duration {
        Duration::from_secs(self.policy.ask_timeout_s.unwrap_or(DEFAULT_ASK_TIMEOUT_S).into())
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

    pub(crate) fn uses_secret(&self, name: &str) -> bool {
        self.inject.iter().any(|rule| rule.secrets().contains(&name))
    }

    /// The environment variables that the guest should get, with their placeholder values.
    pub fn placeholders(&self) -> BTreeMap<String, String> {
        let variables = self.policy.inject.iter().flat_map(|rule| {
            let of_aws = rule.aws.iter().flat_map(|_| aws::VARIABLES);
            rule.env.as_deref().into_iter().chain(of_aws)
        });
        variables.map(|name| (name.into(), format!("warren-placeholder-{name}"))).collect()
    }

    /// A name resolves if it may be reached on some port. Returns an entry that says so.
    pub(crate) fn decide_name(&self, name: &Name) -> Result<&Entry, Verdict> {
        let host = Host::Name(name.clone());
        let covers = |entry: &&Entry| entry.covers_host(&host);
        refuse_if(self.deny.iter().filter(covers).find(|entry| entry.port.is_none()))?;
        let entry = self.allow.iter().chain(&self.ask).find(covers);
        entry.ok_or_else(|| Verdict::not_allowed(name.to_string()))
    }

    pub(crate) fn decide(&self, target: &Target) -> Result<Grant, Verdict> {
        refuse_if(self.deny.iter().find(|entry| entry.covers(target)))?;
        let asking = self.asking(target);
        // Prefer `*`: it allows the address anyway, so checking the name would protect nothing.
        let opening = self.allow.iter().filter(|entry| entry.opens(target));
        let entry = asking.or_else(|| opening.min_by_key(|entry| entry.is_named()));
        let entry = entry.ok_or_else(|| Verdict::not_allowed(target.entry()))?;

        let host = &target.host;
        let requests = self.requests.iter().cloned().enumerate();
        let mut grant = Grant {
            entry: entry.clone(),
            handling: Handling::Terminate,
            asks: asking.is_some(),
            injections: self
                .inject
                .iter()
                .filter(|it| it.host.covers_host(host))
                .cloned()
                .collect(),
            requests: requests.filter(|(_, rule)| rule.host.covers_host(host)).collect(),
            git: self.git.iter().filter(|rule| rule.host.covers_host(host)).cloned().collect(),
            screened_for: self.restricted.clone(),
        };
        let is_by_name = entry.is_named() || (grant.asks && matches!(host, Host::Name(_)));
        grant.handling = match grant.injections.iter().find(|rule| rule.is_for(target)) {
            Some(rule) if rule.postgres().is_some() => Handling::Postgres,
            Some(rule) if rule.ssh().is_some() => Handling::Ssh,
            Some(_) => Handling::Terminate,
            None if grant.is_guarded() => Handling::Terminate,
            None if !is_by_name && self.restricted.is_empty() => Handling::Relay,
            None if !is_by_name => Handling::Screen,
            None if self.passthrough.iter().any(|it| it.covers(target)) => Handling::Passthrough,
            None => Handling::Terminate,
        };
        Ok(grant)
    }

    /// The `ask` entry for the target, unless an `allow` entry of higher rank opens it.
    pub(super) fn asking(&self, target: &Target) -> Option<&Entry> {
        let ask = self.ask.iter().filter(|it| it.covers(target)).max_by_key(|it| it.rank())?;
        let outranks = |allow: &Entry| allow.opens(target) && allow.rank() > ask.rank();
        (!self.allow.iter().any(outranks)).then_some(ask)
    }

    /// Denied ranges also apply to the address that an allowed name resolves to.
    pub(crate) fn decide_address(&self, address: IpAddr, port: u16) -> Result<(), Verdict> {
        refuse_if(self.deny.iter().find(|it| it.covers_address(address) && it.covers_port(port)))
    }

    /// A name that only `*` allows must not lead to an address in `ask`. Nobody can be asked by then.
    pub(crate) fn decide_resolved(&self, target: &Target, address: IpAddr) -> Result<(), Verdict> {
        let (IpAddr::V4(address), grant) = (address, self.decide(target)?) else { return Ok(()) };
        match self.asking(&Target { host: Host::Address(address), port: target.port }) {
            Some(entry) if !grant.asks && !grant.entry.is_named() => {
                let detail = "its address needs approval, so it must be dialled by that";
                Err(Verdict::new(Reason::Denied, detail).by(entry))
            }
            _ => Ok(()),
        }
    }

    /// Whether a connection that was made to another address or name may ask for this site.
    pub(crate) fn decide_site(&self, site: &Target) -> Result<(), Verdict> {
        refuse_if(self.deny.iter().find(|entry| entry.is_named() && entry.covers(site)))?;
        match self.guard_of(site) {
            Some(entry) => {
                let detail = format!("{} has rules, so it must be dialled by name", site.host);
                Err(Verdict::new(Reason::Denied, detail).by(entry))
            }
            None => Ok(()),
        }
    }

    /// The named entry that has a person or a rule decide about the site's traffic.
    fn guard_of(&self, site: &Target) -> Option<&Entry> {
        let guarded = self.requests.iter().map(|it| &it.host);
        let mut guarded = guarded.chain(self.git.iter().map(|it| &it.host));
        let asking = self.asking(site).filter(|entry| entry.is_named());
        asking.or_else(|| guarded.find(|entry| entry.covers_host(&site.host)))
    }

    /// The restricted names that can be resolved, in order.
    pub(crate) fn restricted_names(&self) -> Vec<Name> {
        let names = self.restricted.iter().filter_map(Entry::exact_name).cloned();
        Vec::from_iter(BTreeSet::from_iter(names))
    }

    /// Whether [`Rules::decide_neighbours`] could object to this target.
    pub(crate) fn minds_neighbours(&self, target: &Target) -> bool {
        let has_guards = !(self.ask.is_empty() && self.requests.is_empty() && self.git.is_empty());
        has_guards || matches!(target.host, Host::Address(_))
    }

    /// For a screened connection whose address these restricted names have too. It is refused if it
    /// was dialled by number. Otherwise this says whether it must be inspected, since a denied name
    /// often shares its address with thousands of others.
    pub(crate) fn decide_neighbours(
        &self,
        target: &Target,
        names: Vec<Name>,
    ) -> Result<bool, Verdict> {
        let sites =
            names.into_iter().map(|name| Target { host: Host::Name(name), port: target.port });
        let mut others = sites.filter(|site| site != target);
        match target.host {
            Host::Address(_) => others.try_for_each(|site| self.decide_site(&site)).map(|()| false),
            Host::Name(_) => Ok(others.any(|site| self.guard_of(&site).is_some())),
        }
    }
}

fn refuse_if(denial: Option<&Entry>) -> Result<(), Verdict> {
    match denial {
        Some(entry) => Err(Verdict::new(Reason::Denied, "the network policy denies it").by(entry)),
        None => Ok(()),
    }
}
