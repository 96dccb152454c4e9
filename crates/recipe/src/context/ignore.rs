//! The rules of `.dockerignore`, which `COPY --exclude` shares.

use warren_model::Result;
use warren_protocol::archive::{clean, split};

use super::pattern::{Pattern, WILDCARDS};

#[derive(Default)]
pub(crate) struct Ignore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    /// For a rule that starts with `!`, the text before its first wildcard.
    exception: Option<Vec<u8>>,
}

impl Ignore {
    pub(super) fn from_file(text: &str) -> Result<Self> {
        let lines = text.split(['\r', '\n']);
        Self::new(lines.filter(|line| !line.starts_with('#')))
    }

    pub(crate) fn new<'a>(lines: impl Iterator<Item = &'a str>) -> Result<Self> {
        let rule = |line: &str| {
            let exception = line.strip_prefix('!').map(str::trim);
            let start =
                |text: &str| clean(text.split(WILDCARDS).next().unwrap_or_default().as_bytes());
            Ok(Rule {
                pattern: Pattern::new(exception.unwrap_or(line))?,
                exception: exception.map(start),
            })
        };
        let rules = lines.map(str::trim).filter(|line| !line.is_empty()).map(rule);
        rules.collect::<Result<_>>().map(Self)
    }

    /// The last rule that matches the path, or a directory above it, decides.
    pub(crate) fn excludes(&self, path: &[u8]) -> bool {
        let last = self.0.iter().rfind(|rule| ancestors(path).any(|it| rule.pattern.matches(it)));
        last.is_some_and(|rule| rule.exception.is_none())
    }

    /// Whether an exception could bring back something in an excluded directory.
    pub(super) fn may_include_beneath(&self, directory: &[u8]) -> bool {
        let inside = &[directory, b"/"].concat();
        let mut exceptions = self.0.iter().filter_map(|rule| rule.exception.as_ref());
        exceptions.any(|start| start.starts_with(inside) || inside.starts_with(start))
    }
}

/// Yields the path and then its parents, without the root.
pub(super) fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path), |path| Some(split(path).0)).take_while(|it| !it.is_empty())
}
