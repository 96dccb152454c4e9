//! The pipes or the terminal between the agent and a command.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;

use rustix::io::ioctl_fionbio;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use warren_files::users::User;
use warren_protocol::{Stream, TerminalSize};

use crate::process::Stdio;

/// The agent's ends are non-blocking. The command's ends are owned by its user, so that it can
/// reopen them as `/dev/stdout` and the like.
pub(super) struct Streams {
    pub child: Stdio,
    pub input: File,
    pub outputs: Vec<(Stream, File)>,
    pub terminal: Option<File>,
}

impl Streams {
    pub(super) fn open(terminal: Option<TerminalSize>, user: &User) -> io::Result<Self> {
        terminal.map_or_else(|| Self::pipes(user), |size| Self::terminal(size, user))
    }

    fn pipes(user: &User) -> io::Result<Self> {
        let pipe = || -> io::Result<_> {
            let ends = pipe_with(PipeFlags::CLOEXEC)?;
            fchown(&ends.0, Some(user.uid), Some(user.gid))?;
            Ok(ends)
        };
        let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
        Ok(Self {
            child: Stdio::Plain([stdin, stdout, stderr]),
            input: ours(input)?,
            outputs: vec![(Stream::Stdout, ours(output)?), (Stream::Stderr, ours(errors)?)],
            terminal: None,
        })
    }

    fn terminal(size: TerminalSize, user: &User) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = ours(pty::openpt(flags)?)?;
        pty::unlockpt(&master)?;
        resize(&master, size)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        fchown(&slave, Some(user.uid), None)?;
        let mut settings = termios::tcgetattr(&slave)?;
        settings.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
        Ok(Self {
            child: Stdio::Terminal(slave),
            input: master.try_clone()?,
            outputs: vec![(Stream::Stdout, master.try_clone()?)],
            terminal: Some(master),
        })
    }
}

fn ours(end: OwnedFd) -> io::Result<File> {
    ioctl_fionbio(&end, true)?;
    Ok(end.into())
}

pub(super) fn resize(terminal: &File, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_col: size.cols, ws_row: size.rows, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(terminal, size)?)
}
