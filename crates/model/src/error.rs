//! The one error type that reaches users.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($code:ident $status:literal $retryable:literal,)*) => {
        /// Stable: programs may branch on it. Later versions may add codes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum Code {
            $($code,)*
            #[serde(other)]
            Internal,
        }

        impl Code {
            pub fn status(self) -> u16 {
                match self { $(Self::$code => $status,)* Self::Internal => 500 }
            }

            /// Whether the same request may succeed later, with nothing changed by its sender.
            pub fn retryable(self) -> bool {
                match self { $(Self::$code => $retryable,)* Self::Internal => false }
            }
        }
    };
}

codes! {
    InvalidRequest 400 false,
    Unauthenticated 401 false,
    Forbidden 403 false,
    QuotaExceeded 403 false,
    NotFound 404 false,
    SandboxNotFound 404 false,
    CheckpointNotFound 404 false,
    TemplateNotFound 404 false,
    CommandNotFound 404 false,
    FileNotFound 404 false,
    StepNotFound 404 false,
    MethodNotAllowed 405 false,
    NameTaken 409 false,
    InUse 409 false,
    GenerationMismatch 409 false,
    SandboxStarting 409 true,
    SandboxPaused 409 false,
    SandboxRunning 409 false,
    SandboxFailed 409 false,
    Interrupted 409 true,
    Cancelled 409 false,
    FileConflict 409 false,
    CommandConflict 409 false,
    CheckpointDamaged 409 false,
    ApprovalEnded 409 false,
    StateGone 409 false,
    MemoryIncompatible 409 false,
    IdempotencyKeyBusy 409 true,
    PreconditionFailed 412 false,
    TooLarge 413 false,
    RangeNotSatisfiable 416 false,
    IdempotencyKeyReused 422 false,
    BuildFailed 422 false,
    ContextRequired 422 false,
    TooManyRequests 429 true,
    GuestError 502 false,
    PortClosed 502 true,
    VmFailed 502 true,
    NoCapacity 503 true,
    NodeUnavailable 503 true,
    StorageUnavailable 503 true,
    GuestUnresponsive 504 true,
    GuestDiskFull 507 false,
    HostDiskFull 507 true,
}

impl Code {
    pub fn because(self, detail: impl fmt::Display) -> Error {
        Error { code: self, detail: detail.to_string(), subtype: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    /// Names the cause, and says what to do.
    pub detail: String,
    #[serde(skip)]
    pub subtype: Option<Subtype>,
}

/// A case within a [`Code`] that E2B's API must tell apart, and that the native API does not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subtype {
    UnknownUser,
}

impl Error {
    pub fn stopping() -> Self {
        Code::Interrupted.because("the server is stopping; try again when it is back")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.detail)
    }
}

impl std::error::Error for Error {}

/// An RFC 9457 problem document.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    /// The code, in words.
    pub title: String,
    pub status: u16,
    pub code: Code,
    /// Names the cause, and says what to do.
    pub detail: String,
    /// Whether the same request may succeed later.
    pub retryable: bool,
}

impl From<Error> for Problem {
    fn from(Error { code, detail, .. }: Error) -> Self {
        let title = crate::word(&code).replace('_', " ");
        Self { title, status: code.status(), code, detail, retryable: code.retryable() }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        problem.code.because(problem.detail)
    }
}
