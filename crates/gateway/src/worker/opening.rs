//! Tells TLS and HTTP from other protocols by their first bytes. Pure.

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";
/// After this many bytes of what may be a request line, assume HTTP and let its parser decide.
const MAX_SNIFF_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    Tls,
    Http(Version),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    Http1,
    Http2,
}

impl Version {
    pub(crate) fn alpn(self) -> Vec<u8> {
        match self {
            Self::Http1 => b"http/1.1".into(),
            Self::Http2 => b"h2".into(),
        }
    }
}

/// What a client speaks, or `None` if it takes more bytes to tell.
pub(crate) fn of_client(bytes: &[u8]) -> Option<Opening> {
    match bytes {
        [0x16] => return None,
        [0x16, 3, ..] => return Some(Opening::Tls),
        _ if bytes.starts_with(HTTP2_PREFACE) => return Some(Opening::Http(Version::Http2)),
        _ if HTTP2_PREFACE.starts_with(bytes) => return None,
        _ => {}
    }
    let mut request = httparse::Request::new(&mut []);
    match request.parse(&bytes[..bytes.len().min(MAX_SNIFF_BYTES)]) {
        _ if request.version.is_some() => Some(Opening::Http(Version::Http1)),
        Err(_) => Some(Opening::Other),
        Ok(_) => (bytes.len() >= MAX_SNIFF_BYTES).then_some(Opening::Http(Version::Http1)),
    }
}

/// Whether a server's first bytes are a TLS record, a status line or HTTP/2's settings.
pub(crate) fn is_web_server(bytes: &[u8]) -> bool {
    matches!(bytes, [0x15 | 0x16, 3, 0..=4, ..] | [0, _, _, 4, 0, 0, 0, 0, 0, ..])
        || bytes.starts_with(b"HTTP/")
}

/// Scans a client's bytes for anything that could select a site on a lenient web server: an HTTP
/// version anywhere, or a URL or path in a first line of text, as in HTTP/0.9.
#[derive(Default)]
pub(crate) struct Tripwire {
    recent: [u8; 5],
    line: FirstLine,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum FirstLine {
    #[default]
    Awaited,
    Text,
    Over,
}

impl Tripwire {
    pub(crate) fn trips(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().any(|&byte| {
            self.recent.rotate_left(1);
            self.recent[4] = byte.to_ascii_lowercase();
            self.line = match (self.line, byte) {
                (FirstLine::Over, _) | (FirstLine::Text, b'\n') | (_, 0) => FirstLine::Over,
                (FirstLine::Awaited, ..=b' ') => FirstLine::Awaited,
                _ => FirstLine::Text,
            };
            let is_target = matches!(self.recent, [.., b':', b'/', b'/'] | [.., ..=b' ', b'/']);
            self.recent == *b"http/" || (self.line == FirstLine::Text && is_target)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POSTGRES: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
    const REDIS: &[u8] = b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$18\r\nhttp://example.com\r\n";

    #[test]
    fn no_prefix_of_an_opening_is_taken_for_another_protocol() {
        let cases: [(&[u8], _); 7] = [
            (b"\x16\x03\x01\x02\0", Opening::Tls),
            (b"\r\npropfind /a HTTP/1.0\r\nA: b\r\n", Opening::Http(Version::Http1)),
            (b"PRI * HTTP/2.0\r\n\r\nSM", Opening::Http(Version::Http2)),
            (b"SSH-2.0-OpenSSH_9.2 Debian\r\n", Opening::Other),
            (b"GET key\r\n", Opening::Other),
            (POSTGRES, Opening::Other),
            (REDIS, Opening::Other),
        ];
        for (bytes, expected) in cases {
            assert_eq!(of_client(bytes), Some(expected));
            for end in 0..bytes.len() {
                assert!(of_client(&bytes[..end]).is_none_or(|opening| opening == expected));
            }
        }
    }

    #[test]
    fn disguised_requests_trip_the_wire_however_they_are_split_and_other_protocols_do_not() {
        let cases: [(&[u8], _); 7] = [
            (b"GET\t/\thttp/1.1\n", true),
            (b"\0junk\r\nGET / HTTP/1.1\r\n", true),
            (b" \r\nGET http://example.com/\r\n", true),
            (b"GET /\r\nHost: example.com\r\n", true),
            (b"EHLO example.com\r\n", false),
            (POSTGRES, false),
            (REDIS, false),
        ];
        for (bytes, expected) in cases {
            for (head, tail) in (0..bytes.len()).map(|split| bytes.split_at(split)) {
                let mut wire = Tripwire::default();
                assert_eq!(wire.trips(head) || wire.trips(tail), expected, "{bytes:?}");
            }
        }
    }
}
