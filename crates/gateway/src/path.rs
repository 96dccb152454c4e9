//! What a server might make of a request's path. Pure.
//!
//! Servers differ. They decode `%2F` or not, once or twice, take `\` for `/`, merge slashes, drop
//! `;parameters` and ignore case. So there are two questions: whether every server would find a
//! path under a prefix, and whether any might.
//!
//! Only a `..` segment can lead out from under a prefix, and clients resolve those before they
//! send. A path that may hold one is *ambiguous*: it might be anywhere, and is surely nowhere.

use icu_normalizer::ComposingNormalizerBorrowed;
use percent_encoding::percent_decode_str;

const MOST_DECODINGS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    raw: String,
    /// As the most lenient server reads them, or else why the path is ambiguous.
    segments: Result<Vec<String>, &'static str>,
}

impl Path {
    /// `raw` is as it is sent, without its query.
    pub(crate) fn new(raw: &str) -> Self {
        Self { raw: raw.into(), segments: lenient_segments(raw) }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.raw
    }

    pub(crate) fn segments(&self) -> Result<&[String], &'static str> {
        self.segments.as_deref().map_err(|why| *why)
    }

    /// Whether every server finds this at or below `prefix`.
    pub(crate) fn is_surely_under(&self, prefix: &Self) -> bool {
        let ends_segment =
            |rest: &str| prefix.raw.ends_with('/') || rest.is_empty() || rest.starts_with('/');
        self.segments.is_ok() && self.raw.strip_prefix(&prefix.raw).is_some_and(ends_segment)
    }

    /// Whether any server might find this at or below `prefix`.
    pub(crate) fn may_be_under(&self, prefix: &Self) -> bool {
        let (Ok(own), Ok(prefix)) = (&self.segments, &prefix.segments) else { return true };
        // Some frameworks take `refunds.json` for `refunds`.
        let is_same = |(own, wanted): (&String, &String)| {
            own.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        own.len() >= prefix.len() && own.iter().zip(prefix).all(is_same)
    }
}

fn lenient_segments(raw: &str) -> Result<Vec<String>, &'static str> {
    let text = decode_fully(raw)?.to_lowercase();
    if text.contains(char::is_control) {
        return Err("has a control character");
    }
    // Where a parameter ends then depends on whether it is dropped before the decoding or after.
    if text.contains(';') && text.matches(['/', '\\']).count() != raw.matches('/').count() {
        return Err("has both a ';' and an encoded separator");
    }
    let mut segments = Vec::new();
    for segment in text.split(['/', '\\']) {
        let stem = segment.split([';', '?', '#']).next().unwrap_or_default().replace('+', " ");
        match stem.trim_end_matches(|c: char| c == '.' || c.is_whitespace()).trim_start() {
            "" if stem.contains("..") => return Err("has a '..' segment"),
            "" => {}
            name => segments.push(name.to_owned()),
        }
    }
    Ok(segments)
}

fn decode_fully(raw: &str) -> Result<String, &'static str> {
    let mut text = raw.to_owned();
    for _ in 0..MOST_DECODINGS {
        let is_escape = |rest: &str| {
            rest.starts_with(['u', 'U'])
                && rest.get(1..5).is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit()))
        };
        if text.split('%').skip(1).any(is_escape) {
            return Err("has a %u escape");
        }
        // This fails on overlong encodings too.
        let decoded = percent_decode_str(&text).decode_utf8().map_err(|_| "is not UTF-8")?;
        let decoded = ComposingNormalizerBorrowed::new_nfkc().normalize(&decoded).into_owned();
        if decoded == text {
            return Ok(text);
        }
        text = decoded;
    }
    Err("is encoded too many times")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(prefix: &str, paths: &str, expected: (bool, bool)) {
        for path in paths.split_whitespace() {
            let (own, prefix) = (Path::new(path), Path::new(prefix));
            assert_eq!(
                (own.is_surely_under(&prefix), own.may_be_under(&prefix)),
                expected,
                "{path}"
            );
        }
    }

    #[test]
    fn a_path_is_surely_under_a_prefix_however_the_rest_is_encoded() {
        let paths = "/v1 /v1/ /v1/a%20b/c.json /v1/..a /v1/@scope%2fname /v1/a%5Cb /v1//a /v1/./a \
            /v1/100%25 /v1/a;b /v1/%C3%A9";
        judge("/v1", paths, (true, true));
        judge("/npm/@scope%2fname", "/npm/@scope%2fname/-/a.tgz", (true, true));
    }

    #[test]
    fn a_path_that_servers_read_differently_only_may_be() {
        let paths = "/V1/a //v1/a /%761/a /./v1 /v1;x/a /v1.json /v1%2fa /v1\\a /v1%20/a /%2576%2531 \
            /%EF%BD%961 /v1/../a /a/../v1 /v1/%2E%2e/a /v1/..;/a /v1/..%5ca /v1/..\\a /v1/..%20/a \
            /v1/%252e%252e/a /v1/%c0%ae%c0%ae/a /v1/..%00/a /v1/%u002e%u002e/a /v1/%EF%BC%8E./a /;a%2fb/v1";
        judge("/v1", paths, (false, true));
        judge("/v1/", "/v1", (false, true));
    }

    #[test]
    fn other_paths_are_not() {
        judge("/v1", "/ /v10 /v2/v1 /a%2fv1 /v1-beta", (false, false));
    }
}
