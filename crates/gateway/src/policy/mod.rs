//! [`Rules`], the checked form of the policy that users write. Nothing here does I/O.

mod changes;
mod check;
mod entry;
mod filter;
mod git;
mod grant;
mod injection;
mod requests;
mod rules;
#[cfg(test)]
mod tests;

pub(crate) use warren_model::{Basic, Postgres};

pub use self::check::PolicyError;
pub use self::entry::{Entry, EntryError};
pub(crate) use self::filter::Request;
pub(crate) use self::git::Repository;
pub(crate) use self::grant::{Grant, Handling};
pub(crate) use self::injection::{AwsRule, Credential, Injection, SshRule};
pub use self::rules::Rules;
