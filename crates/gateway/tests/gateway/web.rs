//! TLS and HTTP under a list of names.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use warren_gateway::{Proxy, Reason};

use crate::sites::{self, tls_client};
use crate::world::{TOKEN, isolated, read_through, skip, worker_pid};

#[test]
fn curl_reaches_an_allowed_name_over_each_version() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["api.example.com", "api.example.com:8443"]})).await;
        for (arguments, expected) in [
            ("--http1.1 https://api.example.com", "hello HTTP/1.1"),
            ("--http2 https://api.example.com", "hello HTTP/2.0"),
            ("--tls-max 1.2 https://api.example.com:8443", "hello HTTP/2.0"),
            ("--http1.0 http://api.example.com", "hello HTTP/1.1"),
            ("--http2-prior-knowledge http://api.example.com", "hello HTTP/2.0"),
            // The h2c upgrade is stripped, but ranges and compression are forwarded.
            ("--http2 -r 1-2 -H accept-encoding:br http://api.example.com/asked", "bytes=1-2|br||"),
            (
                "--http1.1 https://api.example.com/close https://api.example.com/close",
                "closedclosed",
            ),
        ] {
            assert_eq!(world.curl(arguments).await, expected, "{arguments}");
        }
        for version in ["--http1.1", "--http2"] {
            let upload = format!(
                "head -c 3000000 /dev/zero | curl -sS {version} -T - https://api.example.com/mirror | wc -c"
            );
            assert_eq!(world.vm.run(&upload).await, "3000000");
        }
        world.network.flush().await;
        assert!(world.network.sent_bytes() > 6_000_000);
    });
}

#[test]
fn a_sites_early_refusal_says_that_the_connection_ends() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["api.example.com"]})).await;
        let post = "--http1.1 -d part -w '%header{connection}' https://api.example.com";
        assert_eq!(world.curl(&format!("-H content-length:100 {post}/redirect")).await, "close");
        assert_eq!(world.curl(&format!("{post}/mirror")).await, "part");
    });
}

#[test]
fn a_refusal_reaches_an_http2_client_that_is_still_sending() {
    isolated(async |world| {
        let rule = json!({"host": "api.example.com", "methods": ["GET"], "action": "allow"});
        world.set_policy(json!({"allow": ["api.example.com"], "requests": [rule]})).await;
        let upload = "head -c 300000 /dev/zero | curl -sS --http2 --data-binary @- -o /dev/null \
                      -w '%{http_code}' https://api.example.com";
        for _ in 0..20 {
            assert_eq!(world.vm.run(upload).await, "403");
        }
    });
}

#[test]
fn strict_python_and_node_accept_our_certificates() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["api.example.com"]})).await;
        let python = "-c 'import ssl, urllib.request as u
c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT
print(u.urlopen(\"https://api.example.com\", context=c).read().decode())'";
        let node = "-e 'https.get(\"https://api.example.com\", r => r.pipe(process.stdout))'";
        for (program, arguments) in [("python3", python), ("node", node)] {
            if world.vm.run(&format!("command -v {program}")).await.is_empty() {
                skip(&format!("{program} is not installed"));
            } else {
                assert_eq!(world.vm.run(&format!("{program} {arguments}")).await, "hello HTTP/1.1");
            }
        }
    });
}

#[test]
fn another_site_at_the_same_address_cannot_be_named() {
    isolated(async |world| {
        world.set_policy(
            json!({"allow": ["api.example.com", "api.example.com:8080", "api.example.com:8443"]}),
        ).await;
        for port in [443, 8443] {
            let by_sni = format!("--connect-to ::api.example.com:{port} https://other.example.com");
            assert_eq!(world.status(&by_sni).await, "403 sni_mismatch");
        }
        for arguments in [
            "--http1.1 -H host:other.example.com https://api.example.com",
            "--http2 -H host:other.example.com https://api.example.com",
            "--http2 -H host:other.example.com https://api.example.com:8443",
            "-H host:other.example.com http://api.example.com:8080",
            "-H host:api.example.com:8080 http://api.example.com",
            "--request-target http://other.example.com/ http://api.example.com",
        ] {
            assert_eq!(world.status(arguments).await, "403 host_mismatch", "{arguments}");
        }
        assert!(world.sites.take_seen().is_empty());

        let mut stream = world.vm.connect("api.example.com", 80).await;
        let request = |host| format!("GET / HTTP/1.1\r\nHost: {host}.example.com\r\n\r\n");
        stream.write_all((request("api") + &request("other")).as_bytes()).await.unwrap();
        read_through(&mut stream, "host_mismatch").await;
        assert_eq!(world.sites.take_seen(), ["api.example.com /"]);
    });
}

#[test]
fn passthrough_and_the_wildcard_show_the_sites_own_certificate() {
    isolated(async |world| {
        let own = "--cacert /run/root.pem https://api.example.com";
        world.set_policy(json!({"allow": ["*"]})).await;
        assert_eq!(world.status(own).await, "200");
        world
            .set_policy(json!({"allow": ["api.example.com"], "passthrough": ["api.example.com"]}))
            .await;
        assert_eq!(world.status(own).await, "200");
        for other in ["other.example.com", "203.0.113.10"] {
            let arguments = format!("-k --connect-to ::api.example.com: https://{other}");
            assert_eq!(world.status(&arguments).await, "403 sni_mismatch");
        }
    });
}

#[test]
fn an_upstream_that_is_missing_or_has_the_wrong_certificate_is_a_502() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["wrong.example.net", "missing.example.com"]})).await;
        assert_eq!(world.status("https://wrong.example.net").await, "502 upstream_tls");
        assert_eq!(world.status("https://missing.example.com").await, "502 upstream_unreachable");
        assert!(world.sites.take_seen().is_empty());
    });
}

#[test]
fn a_large_client_hello_in_small_records_and_segments_is_read() {
    isolated(async |world| {
        for (passthrough, roots) in
            [(json!([]), "/run/gateway.pem"), (json!(["api.example.com"]), "/run/root.pem")]
        {
            world
                .set_policy(json!({"allow": ["api.example.com"], "passthrough": passthrough}))
                .await;
            let mut socket = world.vm.connect("api.example.com", 443).await;
            let (near, mut far) = tokio::io::duplex(97);
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut far, &mut socket).await });
            let protocols = (0..100).map(|byte| vec![byte; 200]).chain([b"http/1.1".into()]);
            let mut stream = tls_client(near, roots, protocols.collect(), Some(512)).await;
            stream.write_all(b"GET / HTTP/1.1\r\nHost: api.example.com\r\n\r\n").await.unwrap();
            stream.flush().await.unwrap();
            read_through(&mut stream, "hello HTTP/1.1").await;
        }
    });
}

#[test]
fn an_oversized_head_is_not_forwarded() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["api.example.com"]})).await;
        let mut stream = world.vm.connect("api.example.com", 80).await;
        let request = format!(
            "GET / HTTP/1.1\r\nx: {}\r\n\r\n",
            "x".repeat(warren_gateway::limits::HEAD_BYTES)
        );
        // The gateway may hang up before it has read everything.
        let _ = stream.write_all(request.as_bytes()).await;
        let _ = stream.read_to_end(&mut Vec::new()).await;
        assert!(world.sites.take_seen().is_empty());
    });
}

#[test]
fn a_cut_off_body_never_looks_complete() {
    isolated(async |world| {
        for inject in [json!([]), json!([{"host": "api.example.com", "value": "${secret:token}"}])]
        {
            world.set_policy(json!({"allow": ["api.example.com"], "inject": inject})).await;
            for arguments in ["--http1.1 https", "--http2 https", "--http1.0 http"] {
                let script =
                    format!("curl -so /dev/null {arguments}://api.example.com/cut || echo failed");
                assert_eq!(world.vm.run(&script).await, "failed", "{arguments}");
            }
        }
        world.logged(Reason::UpstreamFailed).await;
    });
}

#[test]
fn a_large_download_is_streamed_not_buffered() {
    isolated(async |world| {
        let peak_kib = || -> usize {
            let status = std::fs::read_to_string(format!("/proc/{}/status", worker_pid())).unwrap();
            status
                .split_once("VmHWM:")
                .unwrap()
                .1
                .split_whitespace()
                .next()
                .unwrap()
                .parse()
                .unwrap()
        };
        world.set_policy(json!({"allow": ["api.example.com"]})).await;
        assert_eq!(world.status("https://api.example.com").await, "200");
        let before = peak_kib();
        for version in ["--http1.1", "--http2"] {
            let size = world
                .curl(&format!(
                    "{version} -o /dev/null -w %{{size_download}} https://api.example.com/big"
                ))
                .await;
            assert_eq!(size, (sites::BIG_MIB << 20).to_string());
        }
        assert!(peak_kib() - before < 20 << 10, "grew by {} KiB", peak_kib() - before);
    });
}

#[test]
fn injection_works_through_the_operators_proxy() {
    isolated(async |mut world| {
        let url = format!("http://user:pass@{}:{}", sites::ADDRESS, sites::PROXY);
        world.restart(Some(Proxy::new(&url, "other.example.com").unwrap())).await;
        let inject = json!([{"host": "*.example.com", "value": "${secret:token}"}]);
        world.set_policy(json!({"allow": ["*.example.com"], "inject": inject})).await;

        // Only the proxy can resolve the second name.
        for host in ["api.example.com", "remote.example.com"] {
            assert_eq!(world.status(&format!("https://{host}")).await, "200");
            let seen = world.sites.take_seen();
            assert!(seen[0].starts_with(&format!("CONNECT {host}:443 ")), "{seen:?}");
            assert!(seen[0].contains("Basic dXNlcjpwYXNz") && !seen[0].contains(TOKEN), "{seen:?}");
            assert_eq!(seen[1], format!("{host} / {TOKEN}"));
        }
        assert_eq!(world.status("https://other.example.com").await, "200");
        assert_eq!(world.sites.take_seen(), [format!("other.example.com / {TOKEN}")]);
    });
}
