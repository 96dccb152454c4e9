//! What a Dockerfile's instructions can name: its global `ARG`s and its stages.

use warren_model::Result;

use crate::platform::{ARCHITECTURE, HOST};
use crate::scope::Scope;
use crate::streams::invalid;
use crate::words::{self, MAX_EXPANDED_BYTES, Variables, expand, literal};
use crate::{Action, Base};

/// The limit on an image's name, after expansion.
const MAX_NAME_BYTES: usize = 512;
/// Docker gives these to steps without an `ARG`, in upper or lower case.
const PROXY_ARGUMENTS: [&str; 5] =
    ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY"];

impl Scope {
    pub(crate) fn new(arguments: &Variables, target: Option<&str>) -> Self {
        let platform =
            [("PLATFORM", HOST), ("OS", "linux"), ("ARCH", ARCHITECTURE), ("VARIANT", "")];
        let globals = (platform.into_iter())
            .flat_map(|(name, value)| {
                ["BUILD", "TARGET"].map(|side| (side.to_owned() + name, value))
            })
            .chain([("TARGETSTAGE".into(), target.unwrap_or("default"))])
            .map(|(name, value)| {
                let value = arguments.get(&name).map_or(value, String::as_str).to_owned();
                (name, value)
            });
        Self { arguments: arguments.clone(), globals: globals.collect(), ..Self::default() }
    }

    /// The caller's arguments that every step gets, and that the cache ignores.
    pub fn proxy_variables(&self) -> impl Iterator<Item = (String, String)> {
        let is_proxy = |name: &str| PROXY_ARGUMENTS.iter().any(|it| it.eq_ignore_ascii_case(name));
        self.arguments.clone().into_iter().filter(move |(name, _)| is_proxy(name))
    }

    pub(super) fn expand(&self, word: &str) -> Result<String> {
        expand(word, &self.globals)
    }

    /// As in Docker, a later stage may reuse the name, and shadows the earlier one.
    pub(super) fn name_stage(&mut self, name: &str, index: usize) {
        self.stages.insert(name.to_lowercase(), index);
    }

    pub(super) fn target(&self, name: &str) -> Result<usize> {
        self.stages.get(&name.to_lowercase()).copied().ok_or_else(|| {
            let names = Vec::from_iter(self.stages.keys());
            invalid(format!("there is no stage {name:?}; the named ones are {names:?}"))
        })
    }

    pub(super) fn base(&self, word: &str) -> Result<Base> {
        let name = self.expand(word)?;
        Ok(match self.stages.get(&name.to_lowercase()) {
            Some(&stage) => Base::Stage(stage),
            None if name == "scratch" => Base::Scratch,
            None if name.is_empty() => {
                return Err(invalid(format!("{word} is empty; give it a value with --build-arg")));
            }
            None if name.len() > MAX_NAME_BYTES => return Err(invalid("the name is too long")),
            None => Base::Name(name),
        })
    }

    /// As `base`, for a `from` that may also be a stage's number.
    pub(super) fn origin(&self, word: &str) -> Result<Base> {
        self.expand(word)?.parse().map(Base::Stage).or_else(|_| self.base(word))
    }

    /// Reads an `ARG`. A global one has no actions.
    pub(super) fn declare(&mut self, text: &str, is_global: bool) -> Result<Vec<Action>> {
        let mut actions = Vec::new();
        for word in words::split(text) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it)));
            let value = (self.arguments.get(name).map(|value| literal(value)))
                .or(default.map(String::from))
                .or_else(|| self.globals.get(name).map(|value| literal(value)));
            let Some(value) = value else { continue };
            if is_global {
                let value = self.expand(&value)?;
                self.declared_bytes += value.len();
                self.globals.insert(name.into(), value);
            } else {
                self.declared_bytes += value.len();
                actions.push(Action::Arg { name: name.into(), value });
            }
            if self.declared_bytes > MAX_EXPANDED_BYTES {
                return Err(invalid("the values of the ARGs are over 1 MiB in all"));
            }
        }
        Ok(actions)
    }
}
