//! What is held for a person.

use serde_json::json;
use tokio::io::AsyncWriteExt;
use warren_gateway::{Reason, limits};

use crate::sites::{ECHO, GREETER};
use crate::world::{assert_reset, isolated, read_through};

#[test]
fn each_request_on_a_connection_needs_its_own_approval() {
    isolated(async |world| {
        world.set_policy(json!({"ask": ["*.example.com"]})).await;
        let person = async {
            for (path, is_approved) in [("/one", true), ("/two", false)] {
                let (held, answer) = world.question().await;
                assert_eq!(
                    (held.method.unwrap(), held.path.unwrap()),
                    ("POST".into(), path.into())
                );
                answer.send(is_approved).unwrap();
            }
        };
        let posts = "-o /dev/null -d x https://api.example.com/one https://api.example.com/two";
        assert_eq!(tokio::join!(world.status(posts), person).0, "200 403 approval_denied");
        assert_eq!(world.sites.take_seen(), ["api.example.com /one"]);
    });
}

#[test]
fn another_protocol_is_held_as_a_connection() {
    isolated(async |world| {
        world.set_policy(json!({"ask": ["api.example.com"]})).await;
        let mut stream = world.vm.connect("api.example.com", ECHO).await;
        stream.write_all(b"\0ping").await.unwrap();
        let (held, answer) = world.question().await;
        assert_eq!((held.port, held.method), (ECHO, None));
        answer.send(true).unwrap();
        read_through(&mut stream, "ping").await;

        let mut stream = world.vm.connect("api.example.com", GREETER).await;
        world.question().await.1.send(false).unwrap();
        assert_reset(&mut stream).await;
    });
}

#[test]
fn a_question_ends_with_its_client_its_time_or_its_rule() {
    isolated(async |world| {
        world.set_policy(json!({"ask": ["api.example.com"]})).await;
        let mut stream = world.vm.connect("api.example.com", 80).await;
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        let (_, mut answer) = world.question().await;
        drop(stream);
        answer.closed().await;

        world.logged(Reason::ApprovalExpired).await;

        let mut stream = world.vm.connect("api.example.com", 80).await;
        let post =
            format!("POST / HTTP/1.1\r\ncontent-length: 300000\r\n\r\n{}", "x".repeat(300_000));
        stream.write_all(post.as_bytes()).await.unwrap();
        let (_, mut answer) = world.question().await;
        drop(stream);
        answer.closed().await;

        let allowing = async {
            let (_, mut answer) = world.question().await;
            world.set_policy(json!({"allow": ["api.example.com"]})).await;
            answer.closed().await;
        };
        assert_eq!(tokio::join!(world.status("https://api.example.com/late"), allowing).0, "200");

        world.set_policy(json!({"ask": ["api.example.com"], "ask_timeout_s": 1})).await;
        assert_eq!(world.status("https://api.example.com").await, "403 approval_expired");
        assert_eq!(world.sites.take_seen(), ["api.example.com /late"]);
    });
}

#[test]
fn a_guest_cannot_flood_the_person_by_waiting_or_by_hanging_up() {
    isolated(async |world| {
        world.set_policy(json!({"ask": ["api.example.com"]})).await;
        let address = world.vm.resolve("api.example.com").await.unwrap();
        let ask =
            async || (world.vm.connect_to(address, ECHO).await.unwrap(), world.question().await.1);
        let mut waiting = Vec::new();
        for _ in 0..limits::APPROVALS {
            waiting.push(ask().await);
        }
        assert_eq!(world.status("http://api.example.com").await, "403 approval_limit");
        assert!(world.logged(Reason::ApprovalLimit).await.detail.contains("waiting"));

        for (stream, mut answer) in waiting {
            drop(stream);
            answer.closed().await;
        }
        for _ in limits::APPROVALS..limits::UNANSWERED as usize {
            let (stream, mut answer) = ask().await;
            drop(stream);
            answer.closed().await;
        }
        assert!(world.curl("http://api.example.com").await.contains("gone unanswered"));
    });
}
