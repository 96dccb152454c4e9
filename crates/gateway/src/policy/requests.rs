//! The `requests` rules of a policy.

use warren_model::{RequestAction, RequestRule};

use super::check::{named_host, require};
use super::entry::Entry;
use super::filter::{Filter, Request};

/// HTTP's and WebDAV's. A rule for a misspelt one would restrict nothing.
const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS QUERY TRACE CONNECT PURGE \
                       COPY LOCK MKCOL MOVE PROPFIND PROPPATCH REPORT SEARCH UNLOCK";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub(super) host: Entry,
    pub(super) action: RequestAction,
    pub(super) filter: Filter,
}

impl Rule {
    pub(super) fn check(rule: &RequestRule) -> Result<Self, String> {
        // It would match no real path, and so a rule that was meant to restrict would not.
        let has_star = rule.path_prefix.as_ref().is_some_and(|prefix| prefix.contains('*'));
        require(!has_star, "path_prefix takes no wildcard; it covers every path below it")?;
        let is_known =
            |method: &&String| METHODS.split(' ').any(|it| it.eq_ignore_ascii_case(method));
        if let Some(odd) = rule.methods.iter().flatten().find(|method| !is_known(method)) {
            return Err(format!("{odd:?} is not a method; the known ones are {METHODS}"));
        }
        let filter = Filter::check(&rule.methods, &rule.path_prefix)?;
        Ok(Self { host: named_host(&rule.host)?, action: rule.action, filter })
    }

    pub(super) fn matches(&self, request: &Request) -> bool {
        match self.action {
            RequestAction::Allow if request.is_websocket && self.filter.has_methods() => false,
            RequestAction::Allow => self.filter.surely_matches(request),
            RequestAction::Ask | RequestAction::Deny => self.filter.may_match(request),
        }
    }
}
