//! Injection and scrubbing.

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use warren_gateway::Reason;

use crate::sites::tls_client;
use crate::world::{TOKEN, isolated, read_through};

const MASKED: &str = "Bearer **************";

fn bearer() -> Value {
    let inject = json!([{"host": "api.example.com", "value": "Bearer ${secret:token}"}]);
    json!({"allow": ["*.example.com"], "inject": inject})
}

#[test]
fn a_secret_goes_only_where_its_rule_says() {
    isolated(async |world| {
        let rule = json!({"host": "api.example.com", "header": "Authorization", "value": "${secret:token}",
            "methods": ["GET"], "path_prefix": "/v1/"});
        world.set_policy(json!({"allow": ["*"], "inject": [rule]})).await;
        for (arguments, expected) in [
            ("--http1.1 -H connection:authorization https://api.example.com/v1/a", TOKEN),
            ("--http2 -H authorization:second https://api.example.com/v1/a", TOKEN),
            ("https://api.example.com/v1/@scope%2fname", TOKEN),
            ("-X POST https://api.example.com/v1/a", "guest"),
            ("https://api.example.com/v2/a", "guest"),
            ("--path-as-is https://api.example.com/v1/../a", "guest"),
            ("http://api.example.com/v1/a", "guest"),
        ] {
            assert_eq!(world.status(&format!("-H authorization:guest {arguments}")).await, "200");
            assert_eq!(world.sites.take_seen()[0].split(' ').nth(2), Some(expected), "{arguments}");
        }
        let near_miss = world.logged(Reason::NotInjected).await.detail;
        assert_eq!(
            near_miss,
            "the path has a '..' segment, so authorization is not set on GET /v1/../a"
        );
    });
}

#[test]
fn a_redirect_carries_no_secret_and_a_body_is_left_alone() {
    isolated(async |world| {
        world.set_policy(bearer()).await;
        assert_eq!(world.status("-L https://api.example.com/redirect").await, "200");
        let expected =
            [format!("api.example.com /redirect Bearer {TOKEN}"), "other.example.com /".into()];
        assert_eq!(world.sites.take_seen(), expected);
        let body = "${secret:token} warren-placeholder-TOKEN";
        assert_eq!(world.curl(&format!("-d '{body}' https://api.example.com/mirror")).await, body);
    });
}

#[test]
fn the_most_specific_rule_sets_a_header() {
    isolated(async |world| {
        let rules = [("*.com", "wide"), ("*.example.com", "narrow"), ("api.example.com", "exact")];
        let inject = rules.map(|(host, value)| json!({"host": host, "value": value}));
        world.set_policy(json!({"allow": ["*"], "inject": inject})).await;
        assert_eq!(world.curl("https://api.example.com/echo").await, "exact");
        assert_eq!(world.curl("https://other.example.com/echo").await, "narrow");
    });
}

#[test]
fn each_request_looks_its_secret_up_and_fails_without_it() {
    isolated(async |world| {
        world.set_policy(bearer()).await;
        let socket = world.vm.connect("api.example.com", 443).await;
        let mut stream = tls_client(socket, "/run/gateway.pem", Vec::new(), None).await;
        for value in ["first-value", "second-value"] {
            world.set_secret("token", value, Some("*.example.com"));
            stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
            read_through(&mut stream, "hello HTTP/1.1").await;
            assert_eq!(world.sites.take_seen(), [format!("api.example.com / Bearer {value}")]);
        }
        world.set_secret("token", TOKEN, Some("other.example.com"));
        assert_eq!(world.status("https://api.example.com").await, "403 secret_host_mismatch");
        world.set_secret("token", "a\r\nx: b", None);
        assert_eq!(world.status("https://api.example.com").await, "502 secret_unavailable");
        world.owner.secrets.lock().clear();
        assert_eq!(world.status("https://api.example.com").await, "502 secret_unavailable");
        assert!(world.sites.take_seen().is_empty());
    });
}

#[test]
fn an_echoed_secret_reaches_neither_the_guest_nor_the_log() {
    isolated(async |world| {
        world.set_policy(bearer()).await;
        for version in ["--http1.1", "--http2"] {
            for path in ["echo", "split", "gzip"] {
                let reply =
                    world.curl(&format!("-i {version} https://api.example.com/{path}")).await;
                assert!(
                    reply.ends_with(MASKED) && reply.contains(&format!("x-echo: {MASKED}")),
                    "{reply}"
                );
            }
            let reply = world
                .curl(&format!("-D - -H te:trailers {version} https://api.example.com/trailers"))
                .await;
            assert!(reply.contains(&format!("x-late: {MASKED}")), "{reply}");
            assert_eq!(
                world.status(&format!("-I {version} https://api.example.com/gzip")).await,
                "200"
            );
        }
        assert!(world.sites.take_seen().iter().all(|request| request.ends_with(TOKEN)));
        world.network.flush().await;
        assert!(!format!("{:?}", world.network.log().page(0, usize::MAX)).contains(TOKEN));
    });
}

#[test]
fn basic_credentials_are_sent_and_scrubbed_in_base64() {
    isolated(async |world| {
        world.set_secret("password", "open sesame", None);
        let rule =
            json!({"host": "api.example.com", "basic": {"user": "Aladdin", "secret": "password"}});
        world.set_policy(json!({"allow": ["api.example.com"], "inject": [rule]})).await;
        assert_eq!(
            world.curl("https://api.example.com/split").await,
            format!("Basic {}==", "*".repeat(26))
        );
        assert_eq!(
            world.sites.take_seen(),
            ["api.example.com /split Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="]
        );
    });
}

#[test]
fn what_could_not_be_scrubbed_is_not_asked_for_or_passed_on() {
    isolated(async |world| {
        world.set_policy(bearer()).await;
        let asking =
            "-r 0-9 --compressed -H x-http-method-override:PUT https://api.example.com/asked";
        assert_eq!(world.curl(asking).await, "|identity||");
        assert_eq!(world.status("https://api.example.com/brotli").await, "502 unscrubbable");
        assert_eq!(world.status("https://api.example.com/partial").await, "502 unscrubbable");
        assert_eq!(
            world.status("-X TRACE https://api.example.com").await,
            "403 unsupported_request"
        );
        assert_eq!(
            world.status("--http1.1 https://api.example.com/websocket").await,
            "502 upstream_failed"
        );
    });
}

#[test]
fn websockets_and_event_streams_flow_unbuffered() {
    isolated(async |world| {
        for (policy, expected) in
            [(json!({"allow": ["api.example.com"]}), "guest"), (bearer(), MASKED)]
        {
            world.set_policy(policy).await;
            let open = async |request: &str| {
                let socket = world.vm.connect("api.example.com", 443).await;
                let mut stream = tls_client(socket, "/run/gateway.pem", Vec::new(), None).await;
                stream
                    .write_all(format!("{request}\r\nAuthorization: guest\r\n\r\n").as_bytes())
                    .await
                    .unwrap();
                stream
            };
            read_through(&mut open("GET /events HTTP/1.1").await, "data: first\n\n").await;

            let mut stream =
                open("GET /websocket HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket").await;
            assert!(read_through(&mut stream, "\r\n\r\n").await.starts_with("HTTP/1.1 101"));
            for _ in 0..2 {
                stream.write_all(&[0x81, 0x80, 0, 0, 0, 0]).await.unwrap();
                assert!(read_through(&mut stream, ".").await.ends_with(&format!("{expected}.")));
            }
        }
    });
}

#[test]
fn a_grpc_stream_answers_each_message_before_the_next_is_sent() {
    isolated(async |world| {
        world.set_policy(bearer()).await;
        let socket = world.vm.connect("api.example.com", 443).await;
        let stream = tls_client(socket, "/run/gateway.pem", vec![b"h2".into()], None).await;
        let handshake =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
        let (mut client, driver) = handshake.await.unwrap();
        tokio::spawn(driver);

        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel::<std::io::Result<_>>();
        let body = StreamBody::new(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
        let request = http::Request::post("https://api.example.com/mirror")
            .header("content-type", "application/grpc");
        let mut response = client.send_request(request.body(body).unwrap()).await.unwrap();
        let message =
            |text: &str| Bytes::from([&[0, 0, 0, 0, text.len() as u8], text.as_bytes()].concat());
        for (sent, expected) in [("tok", "tok"), (TOKEN, &MASKED[7..])] {
            sender.send(Ok(Frame::data(message(sent)))).unwrap();
            let frame = response.frame().await.unwrap().unwrap();
            assert_eq!(frame.into_data().unwrap(), message(expected));
        }
    });
}
