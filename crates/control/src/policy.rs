//! Checking a network policy, whether a sandbox's or a build's.

use serde_json::Value;
use warren_gateway::Rules;
use warren_model::limits::POLICY_BYTES;
use warren_model::{Code, Policy, Result};

use crate::db::json;
use crate::vault::sha256;

const SUMMARY_ENTRIES: usize = 50;

pub(crate) fn check(policy: Policy) -> Result<Rules> {
    let invalid =
        |problem| Code::InvalidRequest.because(format!("in the network policy: {problem}"));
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
    let Policy { allow, deny, passthrough, inject } = policy;
    let injected = Vec::from_iter(inject.iter().map(|rule| rule.host.clone()));
    let lists =
        [("allow", allow), ("deny", deny), ("passthrough", passthrough), ("inject", &injected)];
    let shortened = |entries: &[String]| match entries.split_at_checked(SUMMARY_ENTRIES) {
        Some((first, rest @ [_, ..])) => [first, &[format!("and {} more", rest.len())]].concat(),
        _ => entries.into(),
    };
    let given = lists.into_iter().filter(|(_, entries)| !entries.is_empty());
    given.map(|(name, entries)| (name, shortened(entries))).collect()
}
