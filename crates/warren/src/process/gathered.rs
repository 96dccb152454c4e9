//! A command's output, kept for `--json` in place of being printed.

use std::cell::RefCell;

use anyhow::Result;
use warren_model::limits::EXEC_OUTPUT_BYTES;
use warren_model::{ExecResult, Exit};

use super::ends::{Sink, Stream};

#[derive(Default)]
pub(super) struct Gathered(RefCell<Kept>);

#[derive(Default)]
struct Kept {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    truncated: bool,
}

impl Sink for &Gathered {
    async fn write(&self, stream: Stream, bytes: Vec<u8>) -> Result<()> {
        let Kept { stdout, stderr, truncated } = &mut *self.0.borrow_mut();
        let kept = if matches!(stream, Stream::Stdout) { stdout } else { stderr };
        kept.extend(bytes);
        *truncated |= kept.len() > EXEC_OUTPUT_BYTES;
        kept.truncate(EXEC_OUTPUT_BYTES);
        Ok(())
    }
}

impl Gathered {
    /// As the API's `exec` would have answered.
    pub(super) fn result(&self, id: &str, notice: Option<String>, exit: &Exit) -> ExecResult {
        let kept = self.0.borrow();
        ExecResult {
            id: id.into(),
            exit_code: exit.exit_code,
            stdout: String::from_utf8_lossy(&kept.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&kept.stderr).into_owned(),
            timed_out: exit.timed_out,
            out_of_memory: exit.out_of_memory,
            truncated: kept.truncated,
            notice,
        }
    }
}
