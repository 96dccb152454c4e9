//! The `methods` and `path_prefix` of a rule.

use http::Method;

use super::check::require;
use crate::path::Path;

/// What rules see of an HTTP request.
pub(crate) struct Request {
    pub method: Method,
    pub path: Path,
    /// A WebSocket begins as a GET, but can do whatever any method can.
    pub is_websocket: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Filter {
    methods: Option<Vec<Method>>,
    prefix: Option<Path>,
}

impl Filter {
    pub(super) fn check(
        methods: &Option<Vec<String>>,
        path_prefix: &Option<String>,
    ) -> Result<Self, String> {
        let method = |text: &String| {
            let is_word = text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
            let parsed = text.to_ascii_uppercase().parse().ok().filter(|_| is_word);
            parsed.ok_or_else(|| format!("{text:?} is not a method"))
        };
        let methods: Option<Vec<Method>> =
            methods.as_ref().map(|list| list.iter().map(method).collect()).transpose()?;
        require(!methods.as_ref().is_some_and(Vec::is_empty), "leave methods out to mean all")?;
        let prefix = path_prefix.as_deref().map(check_prefix).transpose()?;
        Ok(Self { methods, prefix })
    }

    /// Whether the request matches however a server reads it. For rules that grant something.
    pub(crate) fn surely_matches(&self, Request { method, path, .. }: &Request) -> bool {
        self.methods.as_ref().is_none_or(|methods| methods.contains(method))
            && self.prefix.as_ref().is_none_or(|prefix| path.is_surely_under(prefix))
    }

    /// Whether any server might read the request as matching. For rules that restrict.
    pub(super) fn may_match(&self, Request { method, path, is_websocket }: &Request) -> bool {
        let is = |name: &Method| method.as_str().eq_ignore_ascii_case(name.as_str());
        let covers = |own: &Method| is(own) || (own == Method::GET && is(&Method::HEAD));
        self.methods.as_ref().is_none_or(|methods| *is_websocket || methods.iter().any(covers))
            && self.prefix.as_ref().is_none_or(|prefix| path.may_be_under(prefix))
    }

    pub(super) fn has_methods(&self) -> bool {
        self.methods.is_some()
    }

    /// Why a request that was probably meant to match does not.
    pub(crate) fn near_miss(&self, Request { method, path, .. }: &Request) -> Option<String> {
        let has_method = self.methods.as_ref().is_none_or(|methods| methods.contains(method));
        let prefix =
            self.prefix.as_ref().filter(|prefix| has_method && path.may_be_under(prefix))?;
        match path.segments() {
            _ if path.is_surely_under(prefix) => None,
            Err(why) => Some(format!("the path {why}")),
            Ok(_) => {
                Some(format!("only some servers would find the path under {}", prefix.as_str()))
            }
        }
    }
}

fn check_prefix(text: &str) -> Result<Path, String> {
    require(text.starts_with('/'), "path_prefix must start with '/'")?;
    require(!text.contains(['?', '#']), "path_prefix cannot have a query")?;
    require(
        text.bytes().all(|byte| byte.is_ascii_graphic()),
        "path_prefix must be as it is sent, with spaces and other letters percent-encoded",
    )?;
    let path = Path::new(text);
    path.segments().map_err(|why| format!("path_prefix {why}"))?;
    Ok(path)
}
