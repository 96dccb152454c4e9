//! A command's standard input.

use std::fs::File;

pub(super) struct Input {
    /// Does not block. Absent once closed.
    pub file: Option<File>,
    /// Came with the command. Whoever takes the lock next writes it.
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
