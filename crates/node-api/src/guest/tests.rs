//! A hostile agent, played by a server on loopback.

use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use warren_model::{Code, Exec, Interruption, Paging, Size, limits};
use warren_protocol::frame::{Header, Kind};
use warren_protocol::{CommandInfo, Entry, EntryKind, Exit, Failure, FailureKind, Reply, Stream};

use super::*;
use crate::CommandDefaults;

struct Loopback(SocketAddr);

#[async_trait]
impl AgentConnector for Loopback {
    async fn connect(
        &self,
        _: super::ConnectionPurpose,
    ) -> std::io::Result<Box<dyn super::Stream>> {
        Ok(Box::new(TcpStream::connect(self.0).await?))
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }
}

/// A guest that answers any request with `bytes`, and then hangs up.
async fn guest_that_says(bytes: Vec<u8>) -> Guest {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let agent = Agent::new(Arc::new(Loopback(listener.local_addr().unwrap())));
    tokio::spawn(async move {
        while let Ok((mut host, _)) = listener.accept().await {
            let _ = host.write_all(&bytes).await;
            let _ = host.shutdown().await;
            let _ = host.read_to_end(&mut Vec::new()).await;
        }
    });
    Guest::ungated(GuestEndpoint::new(agent, 1, Size::default(), CommandDefaults::default()), ())
}

fn frame(kind: Kind, payload: &[u8]) -> Vec<u8> {
    [&Header { kind, length: payload.len() }.encode(), payload].concat()
}

fn message(reply: Reply) -> Vec<u8> {
    frame(Kind::Message, &serde_json::to_vec(&reply).unwrap())
}

fn entry() -> Vec<u8> {
    message(Reply::Entry(Entry {
        path: "/f".into(),
        kind: EntryKind::File,
        size: 4,
        mode: u32::MAX,
        uid: 0,
        gid: 0,
        modified_unix_nanos: i64::MIN,
        changed_unix_nanos: 0,
        link_target: None,
    }))
}

fn command() -> Vec<u8> {
    let (id, argv, user) = ("c".into(), Vec::new(), "user".into());
    message(Reply::Command(CommandInfo {
        id,
        pid: 1,
        argv,
        user,
        terminal: false,
        started_unix_ms: i64::MAX,
        exit: None,
        output_end: None,
    }))
}

fn target() -> Target {
    Target { path: "f".into(), user: None }
}

#[tokio::test]
async fn malformed_oversized_and_misplaced_replies_are_the_guests_error() {
    assert_eq!(guest_that_says(entry()).await.stat(target()).await.unwrap().mode, 0o7777);
    for bytes in [
        Vec::new(),
        b"HTTP/1.1 200 OK\r\n\r\n".to_vec(),
        Header { kind: Kind::Message, length: 4_000_000_000 }.encode().to_vec(),
        frame(Kind::Message, b"{\"entry\": 7}"),
        frame(Kind::Message, &[b'['; 100_000]),
        frame(Kind::Data, b"data"),
        entry()[..20].to_vec(),
        command(),
    ] {
        let error = guest_that_says(bytes).await.stat(target()).await.unwrap_err();
        assert_eq!(error.code, Code::GuestError, "{error}");
    }
}

#[tokio::test]
async fn a_list_cannot_be_longer_than_was_asked_for() {
    let paging = Paging { limit: Some(2), cursor: None };
    let list = |count| [entry().repeat(count), message(Reply::Done)].concat();
    assert_eq!(
        guest_that_says(list(3)).await.list(target(), paging.clone()).await.unwrap().items.len(),
        2
    );
    assert!(guest_that_says(list(4)).await.list(target(), paging).await.is_err());
    assert!(
        guest_that_says([command().repeat(2000), message(Reply::Done)].concat())
            .await
            .commands()
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_file_that_is_cut_off_does_not_look_complete() {
    let start = [entry(), frame(Kind::Data, b"half")].concat();
    for (bytes, whole) in [([start.clone(), frame(Kind::Data, b"")].concat(), true), (start, false)]
    {
        let (_, content) = guest_that_says(bytes).await.read(target(), 0, None).await.unwrap();
        assert_eq!(content.try_collect::<Vec<_>>().await.is_ok(), whole);
    }
}

#[tokio::test]
async fn an_exec_keeps_only_so_much_output() {
    let output = [
        message(Reply::Output { stream: Stream::Stdout, end: 0 }),
        frame(Kind::Data, &[b'x'; 1 << 20]),
    ]
    .concat();
    let guest = guest_that_says(
        [command(), output.repeat(9), message(Reply::Exit(Exit::default()))].concat(),
    )
    .await;
    let result = guest.exec(Exec { cmd: vec!["yes".into()], ..Exec::default() }).await.unwrap();
    assert_eq!((result.stdout.len(), result.truncated), (limits::EXEC_OUTPUT_BYTES, true));
}

#[tokio::test]
async fn a_stream_that_breaks_ends_as_lost() {
    let mut events = guest_that_says(command()).await.attach("c", 0).await.unwrap();
    assert!(matches!(events.next().await, Some(Event::Interrupted(Interruption::Lost))));
    assert!(events.next().await.is_none());
}

#[tokio::test]
async fn the_guests_words_are_cut_short_and_cannot_steer_a_terminal() {
    let failure = Failure { kind: FailureKind::FileNotFound, message: "\x1b[2J\n".repeat(50_000) };
    let error =
        guest_that_says(message(Reply::Failed(failure))).await.stat(target()).await.unwrap_err();
    assert_eq!(error.code, Code::FileNotFound);
    assert!(error.detail.len() <= 5000 && !error.detail.contains(char::is_control));
}
