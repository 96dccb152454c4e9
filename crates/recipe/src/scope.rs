//! The `ARG`s and stage names that a Dockerfile has declared so far.

use std::collections::BTreeMap;

use crate::words::Variables;

/// A recipe keeps it for the `ONBUILD` instructions of its bases, which are read during the build.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    /// From the build's caller. They override the values of `ARG`s.
    pub(crate) arguments: Variables,
    /// The `ARG`s before the first `FROM`.
    pub(crate) globals: Variables,
    /// The values of all `ARG`s so far. A word of two bytes can copy a large one.
    pub(crate) declared_bytes: usize,
    pub(crate) stages: BTreeMap<String, usize>,
}
