//! The phrases of E2B's guest daemon. Its clients tell errors apart by them, so ours carry them too.

use warren_model::{Code, Error, Subtype};

/// The start or the end of a message of ours, and what the daemon says in that case.
const PHRASES: &[(&str, &str)] = &[
    (" is a directory", "path is a directory"),
    (" is not a directory", "path is not a directory"),
    ("there is no directory ", "cwd does not exist"),
    (" has its input closed", "stdin not enabled or closed"),
];

pub(super) fn of(error: &Error) -> String {
    let says = |words| error.detail.starts_with(words) || error.detail.ends_with(words);
    let phrase = match error.code {
        Code::GuestDiskFull => Some("not enough disk space available"),
        _ if error.subtype == Some(Subtype::UnknownUser) => Some("invalid username"),
        _ => PHRASES.iter().find(|(ours, _)| says(*ours)).map(|phrase| phrase.1),
    };
    // Go writes the system's errors in lower case.
    let detail = error.detail.replace(": No such file or", ": no such file or");
    phrase.map_or_else(|| detail.clone(), |phrase| format!("{phrase}: {detail}"))
}

/// Each call has its own way to say that its file or process is not there.
pub(super) fn missing(phrase: &str) -> impl FnOnce(Error) -> Error {
    move |error| match error.code {
        Code::FileNotFound | Code::CommandNotFound => {
            error.code.because(format!("{phrase}: {error}"))
        }
        _ => error,
    }
}

pub(super) fn signal(number: i32) -> String {
    let name = match number {
        1 => "hangup",
        2 => "interrupt",
        3 => "quit",
        4 => "illegal instruction",
        6 => "aborted",
        7 => "bus error",
        8 => "floating point exception",
        9 => "killed",
        11 => "segmentation fault",
        13 => "broken pipe",
        14 => "alarm clock",
        15 => "terminated",
        _ => return format!("signal {number}"),
    };
    name.into()
}
