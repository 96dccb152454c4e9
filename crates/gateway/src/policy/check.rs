//! What the checks of all of a policy's lists share.

use super::entry::Entry;
use crate::limits;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{list}[{index}] ({entry:?}): {problem}")]
pub struct PolicyError {
    /// The policy's field, such as `allow`.
    pub list: &'static str,
    pub index: usize,
    /// The entry as written, or a rule's host.
    pub entry: String,
    pub problem: String,
}

pub(super) fn check_list<T, U>(
    list: &'static str,
    items: &[T],
    label: fn(&T) -> &str,
    check: impl Fn(&T) -> Result<U, String>,
) -> Result<Vec<U>, PolicyError> {
    let check_item = |(index, item)| {
        let checked = match index {
            ..limits::POLICY_ENTRIES => check(item),
            _ => Err(format!("a list has at most {} entries", limits::POLICY_ENTRIES)),
        };
        checked.map_err(|problem| {
            let entry = label(item).chars().take(limits::DETAIL_CHARS).collect();
            PolicyError { list, index, entry, problem }
        })
    };
    items.iter().enumerate().map(check_item).collect()
}

pub(super) fn named_host(text: &str) -> Result<Entry, String> {
    let host = text.parse::<Entry>().map_err(|error| error.to_string())?;
    require(host.is_named(), "the host must be a name or *.domain").map(|()| host)
}

pub(super) fn is_short_text(text: &str) -> bool {
    text.len() <= 256 && !text.contains(char::is_control)
}

pub(super) fn require(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}
