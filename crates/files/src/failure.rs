//! Every error here and in the agent is a [`Failure`], ready to be sent to the host.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use warren_protocol::{Failure, FailureKind};

pub type Result<T> = std::result::Result<T, Failure>;

/// Messages quote the caller's input, and must still fit in a reply.
const MAX_MESSAGE_BYTES: usize = 8 << 10;

pub fn failure(kind: FailureKind, message: impl Display) -> Failure {
    let mut message = message.to_string();
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    Failure { kind, message }
}

pub trait Context<T> {
    /// Prefixes the error with `subject`, such as a path.
    fn context(self, subject: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, subject: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let text = error.to_string();
            let cause = text.split(" (os error").next().unwrap_or_default();
            failure(kind_of(&error), format_args!("{subject}: {cause}"))
        })
    }
}

pub fn kind_of(error: &io::Error) -> FailureKind {
    use ErrorKind::*;
    match error.kind() {
        NotFound => FailureKind::FileNotFound,
        AlreadyExists | IsADirectory | NotADirectory | DirectoryNotEmpty | ResourceBusy
        | CrossesDevices => FailureKind::FileConflict,
        InvalidInput | InvalidData | InvalidFilename => FailureKind::Invalid,
        PermissionDenied | ReadOnlyFilesystem => FailureKind::PermissionDenied,
        StorageFull | QuotaExceeded | FileTooLarge => FailureKind::DiskFull,
        TimedOut => FailureKind::TimedOut,
        _ if error.raw_os_error() == Some(libc::ELOOP) => FailureKind::Invalid,
        _ => FailureKind::Other,
    }
}
