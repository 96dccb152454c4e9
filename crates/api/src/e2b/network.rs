//! Translates between E2B's network settings and our policies and port settings. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use warren_control::PortSettings;
use warren_model::{HostHeader, Inject, Policy};

use super::unsupported;
use crate::base::problem::{Result, invalid};

const EVERYWHERE: &str = "0.0.0.0/0";
const ANY: &str = "*";
const THEIR_SECRET: &str = "${e2b.secrets.";
const OUR_SECRET: &str = "${secret:";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Network {
    allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    rules: BTreeMap<String, Vec<Rule>>,
    dns_servers: Vec<Value>,
    https_ports: Vec<Value>,
    egress_proxy: Option<Value>,
    pub mask_request_host: Option<String>,
    expose_localhost_ports: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    transform: Transform,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, String>,
}

impl Network {
    /// At E2B all is open unless denied, and `allowOut` wins. Here a narrower `denyOut` does.
    pub(super) fn policy(&self) -> Result<Policy> {
        let refused = [
            ("`dnsServers`", !self.dns_servers.is_empty()),
            ("`httpsPorts`", !self.https_ports.is_empty()),
            ("`egressProxy`", self.egress_proxy.is_some()),
            ("turning `exposeLocalhostPorts` off", self.expose_localhost_ports == Some(false)),
        ];
        if let Some((name, _)) = refused.into_iter().find(|(_, given)| *given) {
            return Err(unsupported(name));
        }
        let is_all = |entry: &String| entry == EVERYWHERE || entry == ANY;
        let closed = self.allow_internet_access == Some(false) || self.deny_out.iter().any(is_all);
        let (allow, deny) = match (closed, self.allow_out.iter().any(is_all)) {
            (_, true) => (vec![ANY.into()], Vec::new()),
            (true, false) => (self.allow_out.clone(), Vec::new()),
            (false, false) => (vec![ANY.into()], self.deny_out.clone()),
        };
        Ok(Policy { allow, deny, inject: self.injections()?, ..Policy::default() })
    }

    /// As at E2B, ports are public and their servers are sent the URL's host.
    pub(super) fn ports(&self) -> Result<PortSettings> {
        let host_header = match self.mask_request_host.as_deref() {
            None | Some("") => HostHeader::Keep,
            Some(name) => HostHeader::named(name)
                .map_err(|why| invalid(format!("`maskRequestHost` is not valid: {why}")))?,
        };
        Ok(PortSettings { public: self.allow_public_traffic.unwrap_or(true), host_header })
    }

    fn injections(&self) -> Result<Vec<Inject>> {
        let mut injections = Vec::new();
        for (host, rules) in &self.rules {
            for (header, value) in rules.iter().flat_map(|rule| &rule.transform.headers) {
                if value.contains("${e2b.identity.") {
                    return Err(unsupported("`iam`, or its identity tokens"));
                }
                injections.push(Inject {
                    host: host.clone(),
                    header: Some(header.clone()),
                    value: Some(value.replace(THEIR_SECRET, OUR_SECRET)),
                    ..Inject::default()
                });
            }
        }
        Ok(injections)
    }
}

/// As much of a policy as E2B's terms can say.
pub(super) fn describe(policy: &Policy) -> Value {
    let (allowed, denied) = match policy.allow.iter().any(|entry| entry == ANY) {
        true => (Vec::new(), policy.deny.clone()),
        false => (policy.allow.clone(), vec![EVERYWHERE.into()]),
    };
    let mut rules = BTreeMap::<_, [Rule; 1]>::new();
    for Inject { host, header, value, .. } in &policy.inject {
        let Some(value) = value else { continue };
        let [rule] = rules.entry(host).or_default();
        let header = header.clone().unwrap_or("Authorization".into());
        rule.transform.headers.insert(header, value.replace(OUR_SECRET, THEIR_SECRET));
    }
    json!({"allowOut": allowed, "denyOut": denied, "rules": rules})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists(settings: Value) -> (Vec<String>, Vec<String>) {
        let policy = serde_json::from_value::<Network>(settings).unwrap().policy().unwrap();
        (policy.allow, policy.deny)
    }

    #[test]
    fn all_is_open_unless_it_is_denied() {
        let list = |entry: &str| vec![entry.to_owned()];
        assert_eq!(lists(json!({})), (list("*"), vec![]));
        assert_eq!(lists(json!({"denyOut": ["192.0.2.1"]})), (list("*"), list("192.0.2.1")));
        assert_eq!(lists(json!({"allow_internet_access": false})), (vec![], vec![]));
        let only = json!({"allowOut": ["example.com"], "denyOut": [EVERYWHERE]});
        assert_eq!(lists(only), (list("example.com"), vec![]));
    }
}
