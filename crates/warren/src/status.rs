//! Exit statuses.

/// An exit status.
pub(crate) type Status = u8;

pub(crate) const SUCCESS: Status = 0;

pub(crate) const FAILURE: Status = 1;

pub(crate) const USAGE: Status = 2;

/// The status that `timeout(1)` uses.
pub(crate) const TIMED_OUT: Status = 124;

/// Our own failure, where lower statuses belong to the user's command.
pub(crate) const OUR_FAILURE: Status = 125;
