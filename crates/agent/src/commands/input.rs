//! A command's standard input.

use std::fs::File;

pub(super) struct Input {
    /// The non-blocking write end. `None` once closed.
    pub file: Option<File>,
    /// The initial input from the command's spec. The next holder of the lock writes it.
    pub first: Vec<u8>,
    pub close_after_first: bool,
}

impl Input {
    pub(super) fn new(file: File) -> Self {
        Self { file: Some(file), first: Vec::new(), close_after_first: false }
    }

    pub(super) fn close(&mut self) {
        self.file = None;
    }
}
