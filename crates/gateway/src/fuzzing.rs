//! What must hold of each parser for any input. The fuzz targets and the property tests both
//! call these, and each panics if its property fails.

use hickory_proto::op::Message;
use http::Request;
use http::header::HOST;

use crate::name::{Host, Name, Target};
use crate::opening::{self, Tripwire, Version};
use crate::policy::{Entry, Postgres};
use crate::postgres::startup::{self, Packet};
use crate::scrub::{BodyScrubber, FrameScrubber, Needles, Scrubber};
use crate::web::request::{self, Scheme};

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
        if let Ok(name) = crate::dns::name_of(question) {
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
        fn no_startup_packet_chooses_the_user(pairs in "((user|a|)\0){0,6}") {
            super::postgres(format!("\0\x03\0\0{pairs}\0").as_bytes());
        }
    }
}
