//! Protocols other than HTTP, and attempts to pass HTTP off as one.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use warren_gateway::Reason;

use crate::sites::{ECHO, GREETER, TLS_ECHO, tls_client};
use crate::world::{World, assert_reset, isolated, read_through};

async fn allow_ports(world: &World, ports: &[u16]) {
    let entries: Vec<_> = ports.iter().map(|port| format!("api.example.com:{port}")).collect();
    world.set_policy(json!({"allow": entries})).await;
}

#[test]
fn other_protocols_are_relayed_whichever_side_speaks_first() {
    isolated(async |world| {
        allow_ports(&world, &[GREETER, ECHO, TLS_ECHO]).await;
        let mut stream = world.vm.connect("api.example.com", GREETER).await;
        read_through(&mut stream, "SSH-2.0-mock\r\n").await;
        stream.write_all(b"SSH-2.0-guest\r\n").await.unwrap();
        read_through(&mut stream, "SSH-2.0-guest\r\n").await;

        // This could begin a request line, and nothing more is coming.
        let mut stream = world.vm.connect("api.example.com", ECHO).await;
        stream.write_all(b"ping").await.unwrap();
        read_through(&mut stream, "ping").await;
        stream.write_all(b"a quoted HTTP/1.1").await.unwrap();
        stream.shutdown().await.unwrap();
        let mut rest = String::new();
        stream.read_to_string(&mut rest).await.unwrap();
        assert_eq!(rest, "a quoted HTTP/1.1");

        let socket = world.vm.connect("api.example.com", TLS_ECHO).await;
        let mut stream = tls_client(socket, "/run/gateway.pem", Vec::new(), None).await;
        stream.write_all(b"*1\r\n").await.unwrap();
        read_through(&mut stream, "*1\r\n").await;
    });
}

#[test]
fn the_relay_is_no_way_round_the_checks_on_tls_and_http() {
    isolated(async |world| {
        allow_ports(&world, &[80, 443, 8080, 8443, GREETER]).await;
        for (port, bytes) in [
            (80, &b"SSH-2.0-guest\r\n"[..]),
            (443, b"\0\0\0\0"),
            (8080, b"GET\t/\tHTTP/1.1\r\nHost: other.example.com\r\n\r\n"),
            // These are relayed, until the response shows that the server is a web server.
            (8080, b"\0junk\r\n"),
            (8443, b"\x17\x03\x03\0\x01x"),
        ] {
            let mut stream = world.vm.connect("api.example.com", port).await;
            stream.write_all(bytes).await.unwrap();
            assert_reset(&mut stream).await;
        }

        let mut slow = world.vm.connect("api.example.com", 8080).await;
        slow.write_all(b"GET").await.unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(600)).await;
        slow.write_all(b" / HTTP/1.1\r\nHost: other.example.com\r\n\r\n").await.unwrap();
        let _ = slow.read_to_end(&mut Vec::new()).await;

        let mut greeted = world.vm.connect("api.example.com", GREETER).await;
        read_through(&mut greeted, "\r\n").await;
        greeted.write_all(b"GET / HTTP/1.1\r\nHost: other.example.com\r\n\r\n").await.unwrap();
        assert_reset(&mut greeted).await;

        assert_eq!(world.logged(Reason::UnsupportedProtocol).await.port, Some(80));
        assert!(world.sites.take_seen().is_empty());
        assert_eq!(world.status("http://api.example.com:8080").await, "200");
    });
}
