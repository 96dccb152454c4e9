//! The VMs that control has opened on this node, and refers to in later calls.

use std::collections::HashMap;
use std::sync::Weak;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use warren_model::{Code, Error, Result};
use warren_node_api::{BuildVm, Guest};

/// By handle id. The call that opened a handle owns it.
pub(super) type Handles = Mutex<HashMap<String, Weak<Held>>>;

pub(super) struct Held {
    pub guests: Vec<Guest>,
    pub build_vm: Option<Box<dyn BuildVm>>,
    pub released: CancellationToken,
}

impl Held {
    pub(super) fn new(guests: Vec<Guest>) -> Self {
        Self { guests, build_vm: None, released: CancellationToken::new() }
    }

    pub(super) fn build_vm(&self) -> Result<&dyn BuildVm> {
        self.build_vm.as_deref().ok_or_else(released)
    }
}

pub(super) fn released() -> Error {
    Code::Interrupted.because("the sandbox's VM was lost during the request")
}
