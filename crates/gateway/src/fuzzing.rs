//! What must hold of each parser for any input. The fuzz targets and the property tests both
//! call these, and each panics if its property fails.

use hickory_proto::op::Message;
use http::Request;
use http::header::{AUTHORIZATION, HOST};

use crate::aws;
use crate::git::{Push, Service};
use crate::name::{Host, Name, Target};
use crate::path::Path;
use crate::policy::{Entry, Postgres, Rules};
use crate::worker::opening::{self, Tripwire, Version};
use crate::worker::postgres::startup::{self, Packet};
use crate::worker::scrub::{BodyScrubber, FrameScrubber, Needles, Scrubber};
use crate::worker::web::request::{self, Scheme};

/// Names and entries round-trip through printing and parsing.
pub fn name(text: &str) {
    if let Ok(name) = text.parse::<Name>() {
        assert_eq!(name.as_str().parse().as_ref(), Ok(&name));
        assert!(name.as_str().bytes().all(|it| it.is_ascii_graphic() && !it.is_ascii_uppercase()));
    }
    if let Ok(entry) = text.parse::<Entry>() {
        assert_eq!(entry.to_string().parse(), Ok(entry));
    }
}

/// The name that the policy checks has as many labels as the query on the wire.
pub fn dns(bytes: &[u8]) {
    for question in Message::from_vec(bytes).iter().flat_map(|query| &query.queries) {
        if let Ok(name) = crate::worker::dns::name_of(question) {
            assert_eq!(name.as_str().split('.').count(), question.name.iter().count());
        }
    }
}

/// More bytes never change the detected protocol, and splitting the input hides nothing.
pub fn opening(head: &[u8], tail: &[u8]) {
    let whole = [head, tail].concat();
    if let Some(early) = opening::of_client(head) {
        assert_eq!(opening::of_client(&whole), Some(early));
    }
    let mut wire = Tripwire::default();
    assert_eq!(wire.trips(head) || wire.trips(tail), Tripwire::default().trips(&whole));
}

/// A request that is forwarded names the target, and nothing else.
pub fn request(uri: &str, headers: &[(&str, &str)]) {
    let builder = Request::builder().uri(uri);
    let builder =
        headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
    let Ok((mut head, ())) = builder.body(()).map(Request::into_parts) else { return };
    let Ok(host) = "example.com".parse::<Host>() else { return };
    if request::rebuild(&mut head, &Target { host, port: 443 }, Scheme::Https, Version::Http1)
        .is_ok()
    {
        let hosts: Vec<_> = head.headers.get_all(HOST).iter().collect();
        assert!(hosts == ["example.com"] || hosts == ["example.com:443"]);
        assert!(head.uri.authority().is_none() && head.uri.path().starts_with('/'));
    }
}

/// The guest never chooses who logs in.
pub fn postgres(bytes: &[u8]) {
    let Some(Packet::Startup(startup)) = startup::parse(bytes) else { return };
    let login = Postgres { user: "app".into(), secret: "db".into(), database: "shop".into() };
    let users: Vec<_> =
        startup.parameters_for(&login).filter(|(name, _)| *name == "user").collect();
    assert_eq!(users, [("user", "app")]);
}

/// No server that these steps describe finds a path outside a prefix that it is surely under, or
/// inside one that it cannot be under.
pub fn path(raw: &str, steps: &[u8]) {
    let mut read = raw.to_owned();
    for step in steps.iter().take(4) {
        let segments = read.split('/');
        read = match step % 7 {
            0 => percent_encoding::percent_decode_str(&read).decode_utf8_lossy().into(),
            1 => read.replace("%2e", ".").replace("%2E", "."),
            2 => read.replace('\\', "/"),
            3 => read.replace("//", "/"),
            4 => read.to_ascii_lowercase(),
            5 => Vec::from_iter(segments.filter_map(|it| it.split(';').next())).join("/"),
            _ => {
                let resolve = |mut kept: Vec<_>, segment| {
                    match segment {
                        ".." => drop(kept.pop()),
                        "." => {}
                        _ => kept.push(segment),
                    }
                    kept
                };
                format!("/{}", segments.skip(1).fold(Vec::new(), resolve).join("/"))
            }
        };
    }
    let (path, prefix) = (Path::new(raw), Path::new("/a/b"));
    let is_under = read == "/a/b" || read.starts_with("/a/b/");
    assert!(is_under || !path.is_surely_under(&prefix), "{raw} is read as {read}");
    assert!(
        !is_under || !raw.starts_with('/') || path.may_be_under(&prefix),
        "{raw} is read as {read}"
    );
}

/// A push is read alike however it is split, and each ref that it names is checked.
pub fn push(head: &[u8], tail: &[u8]) {
    let (whole, mut at_once, mut in_parts) =
        ([head, tail].concat(), Push::default(), Push::default());
    let outcome = at_once.read(&whole);
    let early = in_parts.read(head);
    assert_eq!(if early == Ok(false) { in_parts.read(&whole) } else { early }, outcome);
    if outcome == Ok(true) {
        assert_eq!(at_once, in_parts);
        let is_foreign = |name: &str| !name.starts_with("refs/heads/agent/");
        let refusal = at_once.refusal(|update| is_foreign(&update.name).then(String::new));
        let mut names = at_once.updates.iter().map(|update| &update.name);
        assert!(refusal.is_some() || !names.any(|name| is_foreign(name) || name.contains("..")));
    }
}

/// A command that is passed on for a granted repository has nothing that a shell would act on.
pub fn git_command(command: &[u8]) {
    let policy =
        serde_json::json!({"allow": ["*"], "git": [{"host": "a.com", "repository": "team/*"}]});
    let Ok(Ok(rules)) = serde_json::from_value(policy).map(Rules::new) else { return };
    let Ok(Ok(grant)) = "a.com".parse().map(|host| rules.decide(&Target { host, port: 22 })) else {
        return;
    };
    if let Some(service) = Service::of_command(command)
        && grant.repository(22, service.repository, service.is_push).is_ok()
    {
        let name = service.repository.trim_start_matches('/').strip_prefix("team/");
        let is_odd = |name: &str| name.contains(['/', '\'', ' ', '$', ';', '\n']) || name == "..";
        assert!(!service.is_push && name.is_some_and(|name| !is_odd(name)));
    }
}

/// STS is never asked for more than it tells anybody, and what is signed has one signature.
pub fn aws(authorization: &str, query: &str, body: &[u8]) {
    let request = Request::post(format!("/?{query}")).header(AUTHORIZATION, authorization);
    let Ok((mut head, ())) = request.header(HOST, "a.com").body(()).map(Request::into_parts) else {
        return;
    };
    if aws::check_call(&head, body, "sts", false).is_ok() {
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let mut fields = form_urlencoded::parse(query).chain(form_urlencoded::parse(body));
        assert!(!fields.any(|(name, value)| name == "Action" && value == "AssumeRole"));
    }
    let credentials = aws_credential_types::Credentials::new("id", "key", None, None, "test");
    if let Ok(Some(scope)) = aws::Scope::of(&head.headers)
        && scope.sign(&mut head, Some(body), credentials, std::time::UNIX_EPOCH).is_ok()
    {
        let expected = format!("Credential=id/19700101/{}/{}/", scope.region, scope.service);
        let values = Vec::from_iter(head.headers.get_all(AUTHORIZATION));
        assert!(matches!(values[..], [one] if one.to_str().is_ok_and(|it| it.contains(&expected))));
    }
}

/// Scrubbing in chunks equals scrubbing the whole, and no framing makes a scrubber panic.
pub fn scrub(secret: &str, pieces: &[&[u8]]) {
    let needles = Needles::new([secret]).filter(|_| !secret.contains(char::is_control));
    let Some(needles) = needles else { return };
    let (mut scrubber, mut output) = (Scrubber::new(needles.clone()), Vec::new());
    pieces.iter().for_each(|piece| scrubber.push(piece, &mut output));
    scrubber.flush(&mut output);
    assert_eq!(output, needles.scrub(&pieces.concat()));

    let mut frames = FrameScrubber::new(needles.clone());
    let _ = pieces.iter().try_for_each(|piece| frames.push(piece).map(drop));
    let grpc = (http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/grpc"));
    if let Ok(mut body) = BodyScrubber::new(needles, &mut [grpc].into_iter().collect()) {
        let _ = pieces.iter().try_for_each(|piece| body.step(&mut piece.to_vec().into()).map(drop));
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn an_opening_is_judged_the_same_however_it_arrives(
            head in "(GET|PRI|\x16|\x03| |/|\\*|HTTP/|1\\.1|2\\.0|\r|\n|://){0,7}",
            tail in "( |/|HTTP/|1|\\.|\r|\n|\0){0,6}",
        ) {
            super::opening(head.as_bytes(), tail.as_bytes());
        }

        #[test]
        fn a_forwarded_request_names_only_its_target(
            uri in "(https://)?(example\\.com|evil\\.com|@|:443|/|\\?|\\*){0,4}",
            hosts in vec("(example\\.com|EXAMPLE\\.com\\.|evil\\.com|@|:443|:1){1,2}", 0..3),
            hop in "host|close",
        ) {
            let hosts = hosts.iter().map(|host| ("host", host.as_str()));
            super::request(&uri, &hosts.chain([("connection", hop.as_str())]).collect::<Vec<_>>());
        }

        #[test]
        fn a_dns_label_cannot_pose_as_two(labels in vec("[a-c.\0。]{1,4}", 1..4)) {
            let name = labels.iter().flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
            let name: Vec<u8> = name.collect();
            super::dns(&[b"\0\0\0\0\0\x01\0\0\0\0\0\0", &name[..], b"\0\0\x01\0\x01"].concat());
        }

        #[test]
        fn no_decoding_of_a_path_escapes_a_rule(
            raw in "/(a/b|a|A|)(/|/|b|B|%62|%2562|%2f|%2F|\\\\|%5c|\\.|\\.\\.|%2e|;|%3b|x){0,7}",
            steps in vec(any::<u8>(), 0..5),
        ) {
            super::path(&raw, &steps);
        }

        #[test]
        fn a_push_is_judged_the_same_however_it_arrives(
            lines in vec("((a{40}|0{40}) ){2}refs/heads/(agent/|main|\\.\\./){1,2}x(\0 side-band-64k|\n|)|shallow a{40}|x", 0..4),
            split in any::<prop::sample::Index>(),
        ) {
            let framed = lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4));
            let bytes = String::from_iter(framed) + "0000PACK";
            let (head, tail) = bytes.as_bytes().split_at(split.index(bytes.len()));
            super::push(head, tail);
        }

        #[test]
        fn only_a_plain_git_command_is_passed_on(
            command in "git-(upload|receive)-pack '/?team/(app|\\.git|\\.|/|'| |;|\\$){1,4}'(|;id)",
        ) {
            super::git_command(command.as_bytes());
        }

        #[test]
        fn no_form_hides_a_call_for_credentials(
            scope in "(1/us-east-1/s3|1/a/b/c|1//sts)/aws4_request(, SignedHeaders=host;a|)",
            forms in ["((Action|%41ction|a)=(AssumeRole|%41ssumeRole|GetCallerIdentity)(&|;)){0,2}"; 2],
        ) {
            let authorization = format!("AWS4-HMAC-SHA256 Credential=warren-placeholder-AWS_ACCESS_KEY_ID/{scope}");
            super::aws(&authorization, &forms[0], forms[1].as_bytes());
        }

        #[test]
        fn no_startup_packet_chooses_the_user(pairs in "((user|a|)\0){0,6}") {
            super::postgres(format!("\0\x03\0\0{pairs}\0").as_bytes());
        }
    }
}
