use http::Method;
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::name::Target;
use crate::verdict::Reason;

fn check(policy: Value) -> Result<Rules, PolicyError> {
    Rules::new(serde_json::from_value(policy).unwrap())
}

fn target(text: &str) -> Target {
    let (host, port) = text.split_once(':').unwrap();
    Target { host: host.parse().unwrap(), port: port.parse().unwrap() }
}

fn decide(policy: &Value, to: &str) -> Result<Handling, Reason> {
    let grant = check(policy.clone()).unwrap().decide(&target(to));
    grant.map(|grant| grant.handling).map_err(|verdict| verdict.reason)
}

#[test]
fn each_kind_of_entry_opens_what_it_says() {
    let policy = json!({
        "allow": ["api.example.com", "*.example.org", "db.example.net:5432", "203.0.113.0/24"],
        "deny": ["admin.example.org", "203.0.113.9:22"],
        "passthrough": ["pinned.example.org", "other.example.com"],
        "inject": [{"host": "db.example.net", "postgres": {"user": "u", "secret": "s", "database": "d"}},
                   {"host": "unlisted.example.com", "value": "x"}],
    });
    for (to, expected) in [
        ("api.example.com:80", Ok(Handling::Terminate)),
        ("api.example.com:22", Err(Reason::NotAllowed)),
        ("a.b.example.org:443", Ok(Handling::Terminate)),
        ("example.org:443", Err(Reason::NotAllowed)),
        ("admin.example.org:443", Err(Reason::Denied)),
        ("pinned.example.org:443", Ok(Handling::Passthrough)),
        ("other.example.com:443", Err(Reason::NotAllowed)),
        ("unlisted.example.com:443", Err(Reason::NotAllowed)),
        ("db.example.net:5432", Ok(Handling::Postgres)),
        ("db.example.net:443", Err(Reason::NotAllowed)),
        ("203.0.113.8:22", Ok(Handling::Relay)),
        ("203.0.113.9:22", Err(Reason::Denied)),
        ("203.0.114.1:443", Err(Reason::NotAllowed)),
    ] {
        assert_eq!(decide(&policy, to), expected, "{to}");
    }
}

#[test]
fn under_the_wildcard_only_hosts_with_a_rule_are_terminated() {
    let inject = json!([{"host": "a.example.com", "value": "x"}]);
    let policy = json!({"allow": ["b.example.com", "*"], "inject": inject});
    assert_eq!(decide(&policy, "a.example.com:443"), Ok(Handling::Terminate));
    assert_eq!(decide(&policy, "a.example.com:22"), Ok(Handling::Relay));
    assert_eq!(decide(&policy, "b.example.com:443"), Ok(Handling::Relay));
}

#[test]
fn an_error_names_the_entry_at_fault() {
    let error = check(json!({"deny": ["example.com", "https://example.org"]})).unwrap_err();
    assert_eq!(error.to_string(), r#"deny[1] ("https://example.org"): give a host, not a URL"#);
    for entry in
        ["", "a:0", "a:+1", "a:65536", "a*.com", "*.*.com", "10.0.0.0/33", "010.0.0.1", "::1"]
    {
        assert_eq!(check(json!({"allow": [entry]})).unwrap_err().entry, entry);
    }
    for rule in [
        json!({"host": "a.com"}),
        json!({"host": "*", "value": "x"}),
        json!({"host": "*.pinned.com", "value": "x"}),
        json!({"host": "a.com", "value": "x", "basic": {"user": "u", "secret": "s"}}),
        json!({"host": "a.com", "value": "${secret:x"}),
        json!({"host": "a.com", "value": "${secret:}"}),
        json!({"host": "a.com", "value": "${HOME}"}),
        json!({"host": "a.com", "value": "x\r\nHost: b.com"}),
        json!({"host": "a.com", "value": "x", "header": "Host"}),
        json!({"host": "a.com", "value": "x", "methods": []}),
        json!({"host": "a.com", "value": "x", "path_prefix": "v1"}),
        json!({"host": "a.com", "value": "x", "env": "A=B"}),
    ] {
        let error = check(json!({"passthrough": ["a.pinned.com"], "inject": [rule]})).unwrap_err();
        assert_eq!((error.list, error.index), ("inject", 0), "{rule}");
    }
    assert!(serde_json::from_value::<Policy>(json!({"alow": []})).is_err());
}

#[test]
fn a_policy_lists_its_secrets_and_placeholders() {
    let rules = check(json!({"inject": [
        {"host": "A.com", "value": "${secret:one}:${secret:two}", "env": "TOKEN"},
        {"host": "b.com", "basic": {"user": "git", "secret": "two"}},
    ]}))
    .unwrap();
    let [a, b] = ["a.com", "b.com"].map(|host| host.parse::<Entry>().unwrap());
    assert_eq!(rules.secrets(), [("one", vec![&a]), ("two", vec![&a, &b])].into());
    assert_eq!(rules.placeholders(), [("TOKEN".into(), "warren-placeholder-TOKEN".into())].into());
}

#[test]
fn a_path_that_servers_could_read_differently_never_matches_a_prefix() {
    let rule = json!({"host": "a.com", "value": "x", "methods": ["get"], "path_prefix": "/v1"});
    let grant =
        check(json!({"allow": ["*"], "inject": [rule]})).unwrap().decide(&target("a.com:443"));
    let rule = &grant.unwrap().injections[0];
    let matches = |method, path| rule.header().unwrap().matches(&method, path);
    for path in ["/v1", "/v1/", "/v1/a%20b/c.json", "/v1/..a"] {
        assert!(matches(Method::GET, path) && !matches(Method::POST, path), "{path}");
    }
    let paths = "/v10 /V1/a //v1/a /%761/a /v1/../a /v1/./a /v1/%2E%2e/a /v1/..;/a /v1/a%2Fb \
        /v1/..%5ca /v1/..\\a /v1/%252e%252e/a /v1/%c0%ae%c0%ae/a /v1/..%00/a /v1/..%20/a";
    for path in paths.split_whitespace() {
        assert!(!matches(Method::GET, path), "{path}");
    }
}

proptest! {
    #[test]
    fn names_match_label_by_label(pattern in vec("[ab]{1,2}", 1..3), name in vec("[ab]{1,2}", 1..4)) {
        let to = format!("{}:443", name.join("."));
        let allows = |entry: String| decide(&json!({"allow": [entry]}), &to).is_ok();
        prop_assert_eq!(allows(pattern.join(".").to_uppercase()), name == pattern);
        let is_below = name.len() > pattern.len() && name.ends_with(&pattern);
        prop_assert_eq!(allows(format!("*.{}", pattern.join("."))), is_below);
    }

    #[test]
    fn the_suggested_entry_permits_what_was_refused_unless_it_is_denied(
        to in "([a-c]{1,3}\\.com|203\\.0\\.113\\.[0-9]):(80|443|[1-9][0-9]{0,3})",
    ) {
        let entry = Rules::default().decide(&target(&to)).unwrap_err().allow.unwrap();
        let (alone, denied) = (json!({"allow": [entry]}), json!({"allow": ["*", entry], "deny": [entry]}));
        prop_assert!(decide(&alone, &to).is_ok());
        prop_assert_eq!(decide(&denied, &to), Err(Reason::Denied));
    }
}

#[test]
fn a_policy_narrows_another_only_if_it_grants_nothing_new() {
    let rule = json!({"host": "a.example.com", "value": "${secret:a}"});
    let rules = |policy| Rules::new(serde_json::from_value(policy).unwrap()).unwrap();
    let deny = json!(["x.example.com"]);
    let old = rules(
        json!({"allow": ["*.example.com", "203.0.113.0/24:22"], "deny": deny, "inject": [rule]}),
    );
    for narrower in [
        json!({"deny": ["*"]}),
        json!({"allow": ["a.example.com:443", "*.b.example.com"], "deny": deny, "inject": [rule]}),
        json!({"allow": ["203.0.113.7:22"], "deny": ["*.example.com"]}),
    ] {
        assert!(rules(narrower.clone()).narrows(&old), "{narrower}");
    }
    for wider in [
        json!({"allow": ["*.example.com"]}),
        json!({"allow": ["*.example.com"], "deny": ["x.example.com:80"]}),
        json!({"allow": ["example.com"], "deny": deny}),
        json!({"allow": ["a.example.com:22"], "deny": deny}),
        json!({"allow": ["203.0.113.7"], "deny": deny}),
        json!({"passthrough": ["b.example.com"], "deny": deny}),
        json!({"inject": [{"host": "b.example.com", "value": "${secret:a}"}], "deny": deny}),
    ] {
        assert!(!rules(wider.clone()).narrows(&old), "{wider}");
    }
}
