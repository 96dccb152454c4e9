use std::io::Write;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use proptest::collection::vec;
use proptest::prelude::*;

use super::websocket::write_head;
use super::*;

fn needles() -> Arc<Needles> {
    Needles::new(["s3cret"]).unwrap()
}

fn body(header: &'static str, value: &str) -> Result<BodyScrubber, Verdict> {
    BodyScrubber::new(
        needles(),
        &mut [(header.parse().unwrap(), value.parse().unwrap())].into_iter().collect(),
    )
}

fn feed(scrubber: &mut BodyScrubber, bytes: &[u8]) -> Result<Vec<u8>, Verdict> {
    let (mut input, mut output) = (Bytes::copy_from_slice(bytes), Vec::new());
    while !input.is_empty() {
        output.extend(scrubber.step(&mut input)?);
    }
    Ok(output)
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

proptest! {
    /// A small alphabet makes occurrences, overlaps and near misses common.
    #[test]
    fn every_split_gives_the_same_output_and_no_secret(secret in "a[ab !]{0,2}b", text in "[ab !\n]{0,9}") {
        let text = text.as_bytes();
        for cuts in 0..1_u32 << text.len() {
            let mut index = 0;
            let is_cut = |_: &u8| { index += 1; cuts >> (index - 1) & 1 == 1 };
            crate::fuzzing::scrub(&secret, &text.split_inclusive(is_cut).collect::<Vec<_>>());
        }
        let masked = Needles::new([&*secret]).unwrap().scrub(text);
        for (index, &byte) in text.iter().enumerate() {
            let starts = (index + 1).saturating_sub(secret.len())..=index;
            let is_secret = starts.into_iter().any(|at| text[at..].starts_with(secret.as_bytes()));
            prop_assert_eq!(masked[index], if is_secret { MASK } else { byte });
        }
    }

    #[test]
    fn arbitrary_framing_causes_no_panic(pieces in vec(vec(prop_oneof![0..3_u8, 125..131_u8], 0..12), 0..6)) {
        crate::fuzzing::scrub("~~", &pieces.iter().map(Vec::as_slice).collect::<Vec<_>>());
    }
}

#[test]
fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
    let released = |text: &str| {
        let mut output = Vec::new();
        Scrubber::new(needles()).push(text.as_bytes(), &mut output);
        output.len()
    };
    assert_eq!(released("try s3c"), released("try xyz"));
    assert_eq!(released("data: s3c\n\n"), 11);
}

#[test]
fn escaped_forms_and_header_names_are_caught() {
    let needles = Needles::new(["a/b+c", "Token"]).unwrap();
    assert_eq!(needles.scrub(br"a\/b+c a%2Fb%2Bc"), b"****** *********");
    let header = |name: &str, value: &str| (name.parse().unwrap(), value.parse().unwrap());
    let mut headers = [header("x-token", "1"), header("x-echo", "<Token>")].into_iter().collect();
    needles.scrub_headers(&mut headers);
    assert_eq!(headers, [header("x-echo", "<*****>")].into_iter().collect());
}

#[test]
fn gzip_is_scrubbed_across_members_at_every_split_and_must_be_complete() {
    let bytes = [gzip(b"one s3c"), gzip(b"ret two")].concat();
    for (head, tail) in (0..bytes.len()).map(|split| bytes.split_at(split)) {
        let mut scrubber = body("content-encoding", "gzip").unwrap();
        let parts = [feed(&mut scrubber, head), feed(&mut scrubber, tail), scrubber.finish()];
        assert_eq!(parts.map(Result::unwrap).concat(), b"one ****** two");
    }
    let bytes = gzip(b"one two");
    for end in 1..bytes.len() {
        let mut scrubber = body("content-encoding", "gzip").unwrap();
        assert!(
            feed(&mut scrubber, &bytes[..end]).and_then(|_| scrubber.finish()).is_err(),
            "{end}"
        );
    }
}

#[test]
fn a_gzip_bomb_is_inflated_a_little_at_a_time() {
    let mut input = Bytes::from(gzip(&vec![0; 4 << 20]));
    let output = body("content-encoding", "gzip").unwrap().step(&mut input).unwrap();
    assert!((1..1_100_000).contains(&output.len()) && !input.is_empty());
}

#[test]
fn other_compression_is_refused() {
    assert!(body("content-encoding", "br").is_err());
    assert!(body("content-encoding", "gzip, gzip").is_err());
    assert!(feed(&mut body("content-type", "application/grpc").unwrap(), b"\x01").is_err());
    assert!(FrameScrubber::new(needles()).push(b"\xc1\x00").is_err());
}

#[test]
fn a_grpc_message_is_released_as_soon_as_it_is_complete() {
    let bytes = b"\0\0\0\0\0\0\0\0\0\x08s3crets3";
    for (head, tail) in (0..bytes.len()).map(|split| bytes.split_at(split)) {
        let mut scrubber = body("content-type", "application/grpc+proto").unwrap();
        let output = [head, tail].map(|piece| feed(&mut scrubber, piece).unwrap()).concat();
        assert_eq!(output, b"\0\0\0\0\0\0\0\0\0\x08******s3");
    }
}

/// The opcode and payload of each message, in the order of their ends.
fn messages(mut bytes: &[u8]) -> Vec<(u8, Vec<u8>)> {
    let (mut done, mut open) = (Vec::new(), Vec::<(u8, Vec<u8>)>::new());
    while let [first, second, rest @ ..] = bytes {
        let (length, rest) = match second {
            126 => (usize::from(u16::from_be_bytes([rest[0], rest[1]])), &rest[2..]),
            _ => (usize::from(*second), rest),
        };
        if first & 0x0f != 0 {
            open.push((first & 0x0f, Vec::new()));
        }
        open.last_mut().unwrap().1.extend(&rest[..length]);
        if first & 0x80 != 0 {
            done.extend(open.pop());
        }
        bytes = &rest[length..];
    }
    done
}

#[test]
fn websocket_messages_are_scrubbed_across_fragments_at_every_split() {
    let long = "s3cret ".repeat(20);
    let mut bytes = Vec::new();
    for (first, payload) in
        [(0x01, "s3"), (0x89, "s3cret"), (0, "cr"), (0, "et s3"), (0x80, ""), (0x82, &long)]
    {
        write_head(first, payload.len(), &mut bytes);
        bytes.extend(payload.bytes());
    }
    let expected =
        [(9, "******".into()), (1, "****** s3".into()), (2, "****** ".repeat(20).into())];
    for (head, tail) in (0..bytes.len()).map(|split| bytes.split_at(split)) {
        let mut scrubber = FrameScrubber::new(needles());
        assert_eq!(messages(&[head, tail].map(|it| scrubber.push(it).unwrap()).concat()), expected);
    }
}
