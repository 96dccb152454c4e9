//! Checking a network policy, whether a sandbox's or a build's.

use serde_json::Value;
use warren_gateway::Rules;
use warren_model::limits::{ASK_TIMEOUT_S, POLICY_BYTES, check_range};
use warren_model::{Code, Policy, Result};

use crate::db::json;
use crate::vault::sha256;

const SUMMARY_ENTRIES: usize = 50;

pub(crate) fn check(policy: Policy) -> Result<Rules> {
    let invalid =
        |problem| Code::InvalidRequest.because(format!("in the network policy: {problem}"));
    check_range("ask_timeout_s", policy.ask_timeout_s, ASK_TIMEOUT_S)?;
    let rules = Rules::new(policy).map_err(|error| invalid(error.to_string()))?;
    match json(rules.policy())?.len() {
        ..=POLICY_BYTES => Ok(rules),
        bytes => Err(invalid(format!("it has {bytes} bytes; the limit is {POLICY_BYTES}"))),
    }
}

/// The policy's ETag.
pub fn policy_tag(policy: &Policy) -> Result<String> {
    Ok(format!("{:.32}", sha256(json(policy)?)))
}

/// For an event. It has no header's value, since that may be a credential.
pub(crate) fn summary(policy: &Policy) -> Value {
    let Policy { allow, ask, deny, passthrough, inject, requests, git, .. } = policy;
    let lists = [
        ("allow", allow),
        ("ask", ask),
        ("deny", deny),
        ("passthrough", passthrough),
        ("inject", &inject.iter().map(|rule| rule.host.clone()).collect()),
        ("requests", &requests.iter().map(|rule| rule.host.clone()).collect()),
        ("git", &git.iter().map(|grant| format!("{}/{}", grant.host, grant.repository)).collect()),
    ];
    let shortened = |entries: &[String]| match entries.split_at_checked(SUMMARY_ENTRIES) {
        Some((first, rest @ [_, ..])) => [first, &[format!("and {} more", rest.len())]].concat(),
        _ => entries.into(),
    };
    let given = lists.into_iter().filter(|(_, entries)| !entries.is_empty());
    given.map(|(name, entries)| (name, shortened(entries))).collect()
}
