//! The terminal that this program runs on.

use anyhow::{Context, Result};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, isatty, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use warren_model::Pty;

use super::ends::Sizes;
use super::stdio;

/// Our terminal's size, or 80 by 24 if we have none.
pub(crate) fn size() -> Pty {
    let mut sizes =
        [stdin(), stdout(), stderr()].into_iter().filter_map(|file| tcgetwinsize(file).ok());
    let size = sizes.find(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or(Pty { cols: 80, rows: 24 }, |size| Pty { cols: size.ws_col, rows: size.ws_row })
}

/// Our terminal passes every key on, Ctrl-C too, until this is dropped.
pub(super) struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

pub(super) fn take_over() -> Result<(Option<RawMode>, Sizes)> {
    let ours = isatty(stdin()) && !stdio::in_background();
    let raw = ours.then(RawMode::enter).transpose().context("cannot take over the terminal")?;
    let mut resized = signal(SignalKind::window_change())?;
    let (sender, sizes) = watch::channel(size());
    tokio::spawn(
        async move { while resized.recv().await.is_some() && sender.send(size()).is_ok() {} },
    );
    Ok((raw, sizes))
}
