use http::Method;
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};
use warren_model::{Held, Policy};

use super::*;
use crate::name::Target;
use crate::path::Path;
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
        ("203.0.113.8:22", Ok(Handling::Screen)),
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
        json!({"host": "a.com", "aws": {"access_key_id": "A", "secret": "s", "services": []}}),
        json!({"host": "a.com", "ssh": {"user": "git", "secret": "s", "host_key": "SHA256:abc"}}),
    ] {
        let error = check(json!({"passthrough": ["a.pinned.com"], "inject": [rule]})).unwrap_err();
        assert_eq!((error.list, error.index), ("inject", 0), "{rule}");
    }
    for (list, rule) in [
        ("requests", json!({"host": "a.pinned.com", "action": "deny"})),
        ("requests", json!({"host": "a.com", "path_prefix": "/admin/*", "action": "deny"})),
        ("git", json!({"host": "a.pinned.com:22", "repository": "t/a"})),
        ("git", json!({"host": "a.com", "repository": "https://a.com/t/a"})),
        ("git", json!({"host": "a.com", "repository": "t/a", "push": ["main"]})),
    ] {
        let error = check(json!({"passthrough": ["a.pinned.com"], list: [rule]})).unwrap_err();
        assert_eq!(error.list, list, "{rule}");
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

fn request(line: &str) -> Request {
    let (method, path) = line.split_once(' ').unwrap();
    let is_websocket = method == "WS";
    let method = if is_websocket { Method::GET } else { method.parse().unwrap() };
    Request { method, path: Path::new(path), is_websocket }
}

/// `Ok` has whether a person is asked.
fn judge(rules: &Rules, to: &str, line: &str) -> Result<bool, Reason> {
    let judged = rules.decide(&target(to)).and_then(|grant| {
        Ok(grant.decide_request(target(to).port, &request(line))?.is_some() || grant.asks)
    });
    judged.map_err(|verdict| verdict.reason)
}

fn with_request_rules() -> Value {
    json!({"allow": ["*"], "requests": [
        {"host": "a.com", "path_prefix": "/v1/refunds/all", "action": "deny"},
        {"host": "a.com", "methods": ["POST"], "path_prefix": "/v1/refunds", "action": "ask"},
        {"host": "a.com", "methods": ["get"], "path_prefix": "/v1", "action": "allow"},
    ]})
}

#[test]
fn the_first_request_rule_that_matches_decides_and_none_refuses() {
    let rules = check(with_request_rules()).unwrap();
    for (line, expected) in [
        ("GET /v1/a%2fb", Ok(false)),
        ("POST /v1/refunds/1", Ok(true)),
        ("post /V1//%72efunds.json", Ok(true)),
        ("GET /v1/refunds/%61ll", Err(Reason::Denied)),
        ("GET /v1/a/../b", Err(Reason::Denied)),
        ("GET /V1/a", Err(Reason::NotAllowed)),
        ("DELETE /v1/a", Err(Reason::NotAllowed)),
        ("WS /v1/a", Err(Reason::NotAllowed)),
    ] {
        for to in ["a.com:443", "a.com:8080"] {
            assert_eq!(judge(&rules, to, line), expected, "{line}");
        }
    }
    assert_eq!(judge(&rules, "b.com:443", "DELETE /"), Ok(false));
}

#[test]
fn the_more_specific_of_allow_and_ask_decides() {
    let policy = json!({"allow": ["*", "a.b.com", "c.com"], "ask": ["*.b.com", "c.com"], "deny": ["d.b.com"]});
    let rules = check(policy).unwrap();
    let hosts =
        ["a.com:443", "a.b.com:443", "a.b.com:22", "x.b.com:443", "c.com:443", "d.b.com:443"];
    let expected = [Ok(false), Ok(false), Ok(true), Ok(true), Ok(true), Err(Reason::Denied)];
    assert_eq!(hosts.map(|to| judge(&rules, to, "GET /")), expected);
}

#[test]
fn approving_for_good_opens_that_request_and_keeps_the_denials() {
    let mut policy = with_request_rules();
    policy["ask"] = json!(["a.com:443", "*.b.com"]);
    let old = check(policy).unwrap();
    let approve = |host: &str, path: &str| {
        let (method, path) = (Some("POST".into()), Some(path.into()));
        let held = Held { host: host.into(), port: 443, method, path, ..Held::default() };
        old.approving(&held).map(|policy| Rules::new(policy).unwrap())
    };
    let new = approve("a.com", "/v1/refunds").unwrap();
    assert_eq!(judge(&new, "a.com:443", "POST /v1/refunds"), Ok(false));
    assert_eq!(judge(&new, "a.com:443", "POST /v1/refunds/all"), Err(Reason::Denied));
    assert!(new.is_within_approvals_of(&old) && !new.narrows(&old));
    let to = target("a.com:443");
    assert!(old.decide(&to).unwrap().survives(&new.decide(&to).unwrap()));

    let new = approve("x.b.com", "/").unwrap();
    assert_eq!(
        ["x.b.com:443", "y.b.com:443"].map(|to| judge(&new, to, "PUT /")),
        [Ok(false), Ok(true)]
    );
    assert!(approve("a.com", "/v1/refunds/*").is_err());
    let (method, path) = (Some("GET".into()), Some("/v1/refunds".into()));
    let held = Held { host: "a.com".into(), port: 443, method, path, websocket: true, query: None };
    assert!(old.approving(&held).unwrap_err().contains("WebSocket"));
}

#[test]
fn approving_for_good_opens_no_other_port() {
    for (allow, ask) in [(vec!["*"], "a.com"), (vec![], "a.com:443"), (vec![], "*.com:443")] {
        let old = check(json!({"allow": allow, "ask": [ask]})).unwrap();
        let held = Held { host: "a.com".into(), port: 443, ..Held::default() };
        let new = Rules::new(old.approving(&held).unwrap()).unwrap();
        let is_open = |to| new.decide(&target(to)).is_ok_and(|grant| !grant.asks);
        assert_eq!(
            ["a.com:443", "a.com:80", "a.com:22"].map(is_open),
            [true, false, false],
            "{ask}"
        );
    }
}

#[test]
fn a_rule_for_a_misspelt_method_is_refused() {
    let rule =
        |method| json!({"requests": [{"host": "a.com", "methods": [method], "action": "deny"}]});
    assert_eq!(["delete", "DELTE"].map(|method| check(rule(method)).is_ok()), [true, false]);
}

#[test]
fn a_git_grant_cannot_be_loosened() {
    let grants = |git: Value| check(json!({"allow": ["a.com"], "git": git})).unwrap();
    let grant = |repository, push: &[&str], delete| json!({"host": "a.com", "repository": repository, "push": push, "delete": delete});
    let old = grants(json!([grant("t/*", &["refs/heads/a/*"], false)]));
    assert!(grants(json!([grant("t/x.git", &["refs/heads/a/b*"], false)])).narrows(&old));
    for wider in [
        json!([]),
        json!([grant("u/x", &[], false)]),
        json!([grant("t/x", &["refs/heads/*"], false)]),
        json!([grant("t/x", &["refs/heads/a/*"], true)]),
    ] {
        assert!(!grants(wider.clone()).narrows(&old), "{wider}");
    }
}

fn any_policy() -> impl Strategy<Value = Value> {
    let hosts = || vec("\\*|\\*\\.com|a\\.com|a\\.com:443|b\\.com", 0..3);
    let rule = ("\\*\\.com|a\\.com", "/|/a", "allow|ask|deny").prop_map(
        |(host, path, action)| json!({"host": host, "path_prefix": path, "action": action}),
    );
    (hosts(), hosts(), hosts(), vec(rule, 0..3)).prop_map(
        |(allow, ask, deny, requests)| json!({"allow": allow, "ask": ask, "deny": deny, "requests": requests}),
    )
}

proptest! {
    #[test]
    fn a_policy_that_narrows_another_lets_no_request_out_more_easily(
        old in any_policy(),
        others in vec(any_policy(), 8),
    ) {
        let old_rules = check(old.clone()).unwrap();
        let ease = |judged: Result<bool, Reason>| judged.map_or(0, |asks| 2 - u8::from(asks));
        for (other, list) in others.iter().zip(["allow", "ask", "deny", "requests"].iter().cycle()) {
            let mut new = old.clone();
            new[list] = other[list].clone();
            let Some(rules) = check(new.clone()).ok().filter(|it| it.narrows(&old_rules)) else { continue };
            for to in ["a.com:443", "a.com:80", "b.com:443", "c.org:443"] {
                for line in ["GET /", "GET /a"] {
                    let (now, before) = (judge(&rules, to, line), judge(&old_rules, to, line));
                    prop_assert!(ease(now) <= ease(before), "{line} to {to} under {new}");
                }
            }
        }
    }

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
