//! [`Rules`], the checked form of the policy that users write. Nothing here does I/O.

mod entry;
mod injection;
mod rules;
#[cfg(test)]
mod tests;

pub(crate) use warren_model::{Basic, Inject, Policy, Postgres};

pub use entry::{Entry, EntryError};
pub(crate) use injection::{Credential, Injection};
pub use rules::Rules;
pub(crate) use rules::{Grant, Handling};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{list}[{index}] ({entry:?}): {problem}")]
pub struct PolicyError {
    /// `allow`, `deny`, `passthrough` or `inject`.
    pub list: &'static str,
    pub index: usize,
    /// The entry as written, or an `inject` rule's host.
    pub entry: String,
    pub problem: String,
}
