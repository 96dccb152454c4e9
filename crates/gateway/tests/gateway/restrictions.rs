//! Hosts that are denied, or have rules, under a policy that allows everything else.

use serde_json::json;
use tokio::io::AsyncWriteExt;
use warren_gateway::Reason;

use crate::sites::{ECHO, GREETER};
use crate::world::{assert_reset, isolated, read_through};

#[test]
fn a_denied_name_is_refused_by_address_by_sni_and_on_any_request() {
    isolated(async |world| {
        // A wildcard cannot be resolved, so only the names in the traffic give it away.
        world.set_policy(json!({"allow": ["*"], "deny": ["*.hidden.example.com"]})).await;
        let by_sni = "-k --connect-to ::203.0.113.10: https://a.hidden.example.com";
        assert_eq!(world.status(by_sni).await, "403 denied");
        assert_eq!(world.status("--cacert /run/root.pem https://api.example.com").await, "200");
        let mut stream = world.vm.connect("api.example.com", 8080).await;
        let request = |host| format!("GET / HTTP/1.1\r\nHost: {host}.example.com\r\n\r\n");
        stream.write_all((request("any") + &request("a.hidden")).as_bytes()).await.unwrap();
        read_through(&mut stream, "denied").await;
        assert_eq!(world.sites.take_seen(), ["api.example.com /", "any.example.com:8080 /"]);
        read_through(&mut world.vm.connect("api.example.com", GREETER).await, "SSH").await;

        world.set_policy(json!({"allow": ["*"], "deny": ["other.example.com"]})).await;
        assert_eq!(world.status("http://203.0.113.10").await, "403 denied");
        assert_eq!(world.status("http://api.example.com").await, "200");
    });
}

#[test]
fn request_rules_hold_by_any_address_name_port_or_header() {
    isolated(async |world| {
        let read_only = json!([{"host": "api.example.com", "methods": ["GET"], "action": "allow"}]);
        world.set_policy(json!({"allow": ["*"], "requests": read_only})).await;
        for (arguments, expected) in [
            ("-d x https://api.example.com", "not_allowed"),
            ("-d x http://api.example.com:8080", "not_allowed"),
            ("-H x_http_method_override:PUT https://api.example.com", "unsupported_request"),
            ("https://api.example.com/?_method=PUT", "unsupported_request"),
            ("'https://api.example.com/?a=1;+_method=PUT'", "unsupported_request"),
            (
                "--http1.1 -H connection:upgrade -H upgrade:websocket https://api.example.com",
                "not_allowed",
            ),
            ("-d x -k -H host:api.example.com https://203.0.113.10", "denied"),
            ("-d x -H host:api.example.com https://other.example.com", "host_mismatch"),
        ] {
            assert_eq!(world.status(arguments).await, format!("403 {expected}"), "{arguments}");
        }
        let mut stream = world.vm.connect("api.example.com", ECHO).await;
        stream.write_all(b"\0ping").await.unwrap();
        assert_reset(&mut stream).await;
        world.logged(Reason::UnsupportedProtocol).await;
        assert!(world.sites.take_seen().is_empty());

        assert_eq!(world.status("https://api.example.com").await, "200");
        assert_eq!(world.status("-d x https://other.example.com").await, "200");
    });
}

#[test]
fn an_address_that_needs_approval_is_not_reached_by_a_name_that_only_the_wildcard_allows() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["*"], "ask": ["203.0.113.0/24"]})).await;
        assert_eq!(world.status("http://api.example.com").await, "403 denied");
        world.set_policy(json!({"allow": ["*"], "ask": ["198.51.100.0/24"]})).await;
        assert_eq!(world.status("http://api.example.com").await, "200");
    });
}

#[test]
fn a_rule_that_opens_a_git_host_opens_no_other_repository_and_no_upload() {
    isolated(async |world| {
        let (host, lfs) = ("api.example.com", "team/app.git/info/lfs");
        let policy = |push: &[&str]| {
            json!({
                "allow": [host],
                "requests": [{"host": host, "action": "allow"}],
                "git": [{"host": host, "repository": "team/app", "push": push}],
            })
        };
        let status = async |flags: &str, path: &str| {
            world.status(&format!("{flags} https://{host}/{path}")).await
        };
        let (batch, unlock) = (format!("{lfs}/objects/batch"), format!("{lfs}/locks/1/unlock"));
        let upload = r#"-d '{"operation":"upload"}'"#;
        world.set_policy(policy(&[])).await;
        for (flags, path) in [
            ("", "team/secret/objects/info/packs"),
            ("", "team/secret/objects/pack/pack-1.pack"),
            ("", "team/secret/objects/4b/825dc642cb6eb9a060e54bf8d69288fbee4904"),
            (upload, &batch),
            (r#"-d '{"operation":"download","Operation":"upload"}'"#, &batch),
            ("-d {}", &unlock),
        ] {
            assert_eq!(status(flags, path).await, "403 git_refused", "{flags} {path}");
        }
        assert_eq!(status("", "team/secret/issues").await, "200");
        assert_eq!(status(r#"-d '{"operation":"download"}'"#, &batch).await, "200");
        world.set_policy(policy(&["refs/heads/*"])).await;
        assert_eq!(status(upload, &batch).await, "200");
    });
}
