//! A mock registry, for what a real one cannot stage: tokens, redirects and broken connections.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use warren_model::Code;
use warren_protocol::archive::{Kind, Member, Writer};
use warren_recipe::{Access, Base, Command, Credentials, Recipe, Stage, Start};

use crate::recorder::{Recorder, names};

type Requests = Arc<Mutex<Vec<String>>>;

fn serve(
    host: &str,
    mut answer: impl FnMut(&str) -> Vec<u8> + Send + 'static,
) -> (String, Requests) {
    let (listener, requests) = (TcpListener::bind((host, 0)).unwrap(), Requests::default());
    let result = (listener.local_addr().unwrap().to_string(), requests.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(|stream| BufReader::new(stream.unwrap())) {
            if stream.fill_buf().unwrap().starts_with(b"GET") {
                let lines = (&mut stream).lines().map(Result::unwrap);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                requests.lock().unwrap().push(head.clone());
                stream.get_mut().write_all(&answer(&head)).unwrap();
            }
        }
    });
    result
}

fn response(head: &str, body: &[u8]) -> Vec<u8> {
    let head =
        format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

/// Gives the registry's address, and the requests to its token server and its blob store.
fn registry(token_host: &str, store_host: &str) -> (String, Requests, Requests) {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    registry_for(architecture, token_host, store_host)
}

fn registry_for(
    architecture: &str,
    token_host: &str,
    store_host: &str,
) -> (String, Requests, Requests) {
    let digest = |bytes: &[u8]| {
        format!("sha256:{}", hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes)))
    };
    let mut layer = Writer::new(Vec::new());
    layer.append(b"file", &Member::new(Kind::File { size: 1 }, 0o644), &b"x"[..]).unwrap();
    let layer = layer.finish().unwrap();
    let triggers = if architecture == "s390x" { &[][..] } else { &["RUN trigger"] };
    let settings =
        json!({"Cmd": ["serve"], "OnBuild": triggers, "Healthcheck": {"Test": ["CMD", "probe"]}});
    let config = json!({"os": "linux", "architecture": architecture, "rootfs": {"diff_ids": [digest(&layer)]}, "config": settings}).to_string();
    let describe = |bytes: &[u8]| json!({"digest": digest(bytes), "size": bytes.len()});
    let manifest =
        json!({"config": describe(config.as_bytes()), "layers": [describe(&layer)]}).to_string();
    let (tokens, token_requests) = serve(token_host, |_| response("200 OK", br#"{"token": "t"}"#));
    let (store, store_requests) =
        serve(store_host, move |head| match head.contains("range: bytes=1048-") {
            true => response("206 Partial Content", &layer[1048..]),
            false => {
                let mut cut = response("200 OK", &layer);
                cut.truncate(cut.len() - layer.len() + 1048);
                cut
            }
        });
    let mut is_busy = true;
    let (address, _) = serve("127.0.0.1", move |head| match () {
        () if !head.contains("Bearer t") => response(
            &format!("401 No\r\nwww-authenticate: Bearer realm=\"http://{tokens}/\",service=\"s\""),
            b"",
        ),
        () if std::mem::take(&mut is_busy) => response("503 Busy", b""),
        () if head.contains("/manifests/") => response("200 OK", manifest.as_bytes()),
        () if head.contains(&digest(config.as_bytes())) => response("200 OK", config.as_bytes()),
        () => response(&format!("307 Elsewhere\r\nlocation: http://{store}/"), b""),
    });
    (address, token_requests, store_requests)
}

#[tokio::test]
async fn a_pull_gets_a_token_retries_resumes_and_keeps_its_login_from_redirects() {
    let (address, tokens, store) = registry("127.0.0.1", "127.0.0.1");
    let mut recorder = Recorder::new();
    let login = Credentials { username: "a".into(), password: "b".into() };
    recorder.options.credentials.insert(address.clone(), login);
    recorder.build(&format!("FROM {address}/x")).await.unwrap();
    assert_eq!(names(&recorder.record().archives[0].1), ["", "file"]);
    assert!(tokens.lock().unwrap()[0].contains("Basic YTpi"));
    let store = store.lock().unwrap();
    assert!(store.len() == 2 && !store.concat().contains("authorization"));
    assert!(store[1].contains("range"));
}

#[tokio::test]
async fn the_address_rule_covers_token_servers_and_redirects() {
    for access in [Access::Refused, Access::Https] {
        let mut recorder = Recorder::new();
        recorder.options.addresses =
            Arc::new(
                move |ip| if ip == Ipv4Addr::LOCALHOST { Access::HttpsOrHttp } else { access },
            );
        let (first, tokens, _) = registry("127.0.0.2", "127.0.0.1");
        let (second, _, store) = registry("127.0.0.1", "127.0.0.2");
        for (address, requests) in [(first, tokens), (second, store)] {
            let error = recorder.build(&format!("FROM {address}/x")).await.unwrap_err();
            assert_eq!(
                (error.code, requests.lock().unwrap().len()),
                (Code::Forbidden, 0),
                "{error}"
            );
        }
    }
}

#[tokio::test]
async fn a_short_rate_limit_is_waited_out_and_a_long_one_ends_the_pull_with_advice() {
    let in_two_hours = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(7230));
    for (long, minutes) in [("21600".to_owned(), 360), (in_two_hours, 121)] {
        let mut waits = ["1".to_owned(), long].into_iter();
        let (address, requests) = serve("127.0.0.1", move |_| {
            response(&format!("429 No\r\nretry-after: {}", waits.next().unwrap_or_default()), b"")
        });
        let began = Instant::now();
        let error = Recorder::new().build(&format!("FROM {address}/x")).await.unwrap_err();
        assert_eq!((error.code, requests.lock().unwrap().len()), (Code::TooManyRequests, 2));
        assert!(began.elapsed() >= Duration::from_secs(1));
        let advice = format!("in {minutes} min, or run `docker login`");
        assert!(error.detail.contains(&advice), "{error}");
    }
}

#[tokio::test]
async fn an_images_triggers_run_for_a_dockerfile_and_its_healthcheck_goes_with_its_cmd() {
    let (address, recorder) = (registry("127.0.0.1", "127.0.0.1").0, Recorder::new());
    let of_image = async |command| {
        let stages = vec![Stage::only(Base::Image(format!("{address}/x")))];
        let start = Some(Start { command, ..Start::default() });
        recorder.run(Recipe { stages, start, ..Recipe::default() }).await.unwrap()
    };
    let built = of_image(None).await;
    assert_eq!(built.startup.unwrap().ready.unwrap().argv, ["probe"]);
    assert_eq!(built.config.triggers, ["RUN trigger"]);
    assert_eq!(of_image(Some(Command::Shell("other".into()))).await.startup.unwrap().ready, None);
    assert_eq!(recorder.record().processes, []);

    recorder.build(&format!("FROM {address}/x")).await.unwrap();
    assert_eq!(recorder.record().calls, ["launch c1", "run trigger"]);
}

#[tokio::test]
async fn an_image_for_another_platform_can_be_copied_from_but_not_run() {
    let (address, recorder) = (registry_for("s390x", "127.0.0.1", "127.0.0.1").0, Recorder::new());
    recorder.write("file", "");
    let build = async |platform: &str, step: &str| {
        let last = "FROM base\nCOPY --from=0 file /";
        recorder.build(&format!("FROM --platform={platform} {address}/x\n{step}\n{last}")).await
    };
    build("linux/s390x", "").await.unwrap();
    assert!(recorder.record().calls.contains(&"pack /file".into()));
    let error = build("linux/s390x", "RUN x").await.unwrap_err().detail;
    assert!(error.starts_with("line 2") && error.contains("can only be copied from"), "{error}");
    let error = build("linux/riscv64", "").await.unwrap_err().detail;
    assert!(error.contains("--platform asks for linux/riscv64"), "{error}");
}
