//! Checking a network policy, whether a sandbox's or a build's.

use warren_gateway::Rules;
use warren_model::limits::POLICY_BYTES;
use warren_model::{Code, Policy, Result};

use crate::db::json;
use crate::vault::sha256;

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
