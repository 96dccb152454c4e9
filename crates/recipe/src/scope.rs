//! The `ARG`s and stage names that a Dockerfile has declared so far.

use std::collections::BTreeMap;

use crate::words::Variables;

/// A recipe keeps its scope for its bases' `ONBUILD` instructions, which are parsed at build time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    /// The caller's build arguments, which override the defaults of `ARG`s.
    pub(crate) arguments: Variables,
    /// The `ARG`s before the first `FROM`.
    pub(crate) globals: Variables,
    /// The total size of all `ARG` values so far. It is bounded, since `$A` can copy a large value.
    pub(crate) declared_bytes: usize,
    pub(crate) stages: BTreeMap<String, usize>,
}
