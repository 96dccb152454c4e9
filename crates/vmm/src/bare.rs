//! A VM with no jail, uid or cgroup: the baseline that benchmarks compare with.
//!
//! Its VMM runs as root, so it is only for guests that run nothing but our own commands.

use std::path::Path;
use std::sync::Arc;

use crate::error::Result;
use crate::jail::{Plan, Vmm};
use crate::monitor::Monitor;
use crate::{Jail, Network, Process};

/// A network namespace and a console, made ahead so that only the VMM's start is timed.
pub struct PreparedJail(Jail);

/// Its VMM is killed when this is dropped.
pub struct BareVm {
    pub process: Process,
    pub network: Arc<Network>,
    pub monitor: Box<dyn Monitor>,
}

impl PreparedJail {
    /// `directory` exists, and is the caller's to remove.
    pub async fn new(directory: &Path) -> Result<Self> {
        Jail::new(directory, None).await.map(Self)
    }

    pub async fn start(mut self, vmm: &dyn Vmm, plan: Plan) -> Result<BareVm> {
        self.0.prepare(vmm).await?;
        let (process, monitor) = self.0.start(vmm, plan).await?;
        Ok(BareVm { process, network: self.0.network, monitor })
    }
}
