//! The operator's fixed settings: how a model's sandboxes are created, and which ones it may use.
//!
//! The key may open a whole project, so every tool asks here first. A sandbox is in scope if it
//! has the scope's label and may reach nothing that the scope's policy does not.

use std::collections::{BTreeMap, BTreeSet};

use warren_gateway::Rules;
use warren_model::{Code, CreateSandbox, GitGrant, Policy, Result, Sandbox, Size, limits};

/// The only built-in template in which `run_code` works.
pub(crate) const DEFAULT_TEMPLATE: &str = "code-interpreter-v1";
const BUILT_IN: [&str; 5] = ["base", DEFAULT_TEMPLATE, "desktop", "docker", "e2b-base"];
const DEFAULT_LABEL: &str = "default";
const LABEL_KEY: &str = "mcp";
/// The query parameter that lists the sandboxes with a label.
pub(crate) const LABEL_FILTER: &str = "metadata.mcp";

#[derive(Debug)]
pub struct Scope {
    create: CreateSandbox,
    policy: Policy,
    label: String,
}

impl Scope {
    /// Every new sandbox is made with `create`, under a name of the model's choice.
    pub fn new(mut create: CreateSandbox, label: Option<String>) -> Result<Self> {
        let label = label.unwrap_or_else(|| DEFAULT_LABEL.into());
        limits::check_text("label", &label, limits::NAME_BYTES)?;
        if label.is_empty() {
            return Err(Code::InvalidRequest.because("`label` is empty; give one, or leave it out"));
        }
        Size::default().with(create.vcpus, create.memory_mib, create.disk_mib)?;
        create.template.get_or_insert_with(|| DEFAULT_TEMPLATE.into());
        create.metadata = Some(BTreeMap::from([(LABEL_KEY.into(), label.clone())]));
        Ok(Self { policy: create.network.clone().unwrap_or_default(), create, label })
    }

    pub(crate) fn label(&self) -> &str {
        &self.label
    }

    /// Whether its sandboxes may come from this built-in template. A project's own may be built on any.
    pub(crate) fn may_come_from(&self, built_in: &str) -> bool {
        let template = self.create.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
        template == built_in || !BUILT_IN.contains(&template)
    }

    pub(crate) fn new_sandbox(&self, name: Option<String>) -> CreateSandbox {
        CreateSandbox { name, ..self.create.clone() }
    }

    pub(crate) fn admit(&self, sandbox: &Sandbox) -> Result<()> {
        let fault = if sandbox.metadata.get(LABEL_KEY) != Some(&self.label) {
            "was not made for these tools; use one from list_sandboxes, or call create_sandbox"
        } else if !is_within(&sandbox.network, &self.policy) {
            "has a wider network policy than the operator gave these tools. Its work is safe: ask \
             the user to give the MCP client's configuration the same policy, or to undo the change"
        } else {
            return Ok(());
        };
        Err(Code::Forbidden.because(format!("that sandbox {fault}")))
    }

    /// Describes the network policy to a model, which would otherwise learn it by failing.
    pub(crate) fn describe_network(&self) -> String {
        let Policy { allow, ask, deny, inject, requests, git, .. } = &self.policy;
        let mut text = match (allow.join(", "), deny.join(", ")) {
            (allow, _) if allow.is_empty() && ask.is_empty() => {
                "Sandboxes have no network access.".into()
            }
            (allow, _) if allow.is_empty() => "Sandboxes can reach nothing unasked.".into(),
            (allow, deny) if deny.is_empty() => format!("Sandboxes can reach only: {allow}."),
            (allow, deny) => format!("Sandboxes can reach only: {allow}; except: {deny}."),
        };
        if !ask.is_empty() {
            text += &format!(" Requests to {} wait until a person approves.", ask.join(", "));
        }
        for host in BTreeSet::from_iter(requests.iter().map(|rule| &rule.host)) {
            text += &format!(" Some requests to {host} are refused, or wait for a person.");
        }
        for GitGrant { host, repository, push, .. } in git {
            let refs = if push.is_empty() { "no ref".into() } else { push.join(", ") };
            text += &format!(" git can fetch {repository} from {host}, and push to {refs}.");
        }
        for rule in inject {
            text += &format!(" Requests to {} get their credential on the way.", rule.host);
        }
        text + " Only the operator can change that."
    }
}

fn is_within(policy: &Policy, bound: &Policy) -> bool {
    let rules = |policy: &Policy| Rules::new(policy.clone()).ok();
    rules(policy).zip(rules(bound)).is_some_and(|(own, bound)| own.is_within_approvals_of(&bound))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_policy_is_wider_if_any_of_its_lists_grants_more() {
        let rule = |secret: &str| json!({"host": "a.example.com", "value": secret});
        let bound = json!({
            "allow": ["a.example.com", "*.example.org"],
            "ask": ["*.example.net"],
            "deny": ["admin.example.org"],
            "inject": [rule("first"), rule("second")],
        });
        let within = |list: &str, entries: Value| {
            let mut policy = bound.clone();
            policy[list] = entries;
            let parse = |policy| serde_json::from_value(policy).unwrap();
            is_within(&parse(policy), &parse(bound.clone()))
        };
        assert!(within("allow", json!(["*.example.org"])));
        assert!(within("allow", json!(["approved.example.net"])));
        assert!(within("deny", json!(["b.example.org", "admin.example.org"])));
        assert!(within("inject", json!([rule("second")])));

        assert!(!within("allow", json!(["a.example.com", "*"])));
        assert!(!within("deny", json!([])));
        assert!(!within("passthrough", json!(["b.example.org"])));
        assert!(!within("inject", json!([rule("third")])));
        assert!(!within("inject", json!([rule("second"), rule("first")])));
    }
}
