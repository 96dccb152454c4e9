//! One VM's link to its sandbox's network.

use std::os::fd::BorrowedFd;

use warren_gateway::{Attachment, Listeners, NameMap, Network};
use warren_model::{Code, Error, Result};

pub(super) enum Uplink {
    Offline {
        /// Opened early, since opening them is the slow part of going online.
        listeners: Option<Listeners>,
        /// The addresses that the gateway's DNS gave the guest, which it may have cached.
        names: NameMap,
    },
    Online {
        network: Network,
        _attachment: Attachment,
    },
}

impl Default for Uplink {
    fn default() -> Self {
        Self::Offline { listeners: None, names: NameMap::default() }
    }
}

pub(super) async fn listen(namespace: BorrowedFd<'_>) -> Result<Listeners> {
    Listeners::open(namespace).await.map_err(unattached)
}

fn unattached(error: impl std::fmt::Display) -> Error {
    Code::VmFailed.because(format!("the VM cannot be given its network: {error}"))
}

impl Uplink {
    /// For a VM that starts from a checkpoint with these names in its manifest.
    pub(super) fn new(
        listeners: Option<Listeners>,
        names: Option<serde_json::Value>,
    ) -> Result<Self> {
        let names = names.map(serde_json::from_value).transpose().map_err(|error| {
            Code::CheckpointDamaged
                .because(format!("the checkpoint's name map cannot be read: {error}"))
        })?;
        Ok(Self::Offline { listeners, names: names.unwrap_or_default() })
    }

    pub(super) async fn connect(
        &mut self,
        network: &Network,
        namespace: BorrowedFd<'_>,
    ) -> Result<()> {
        let Self::Offline { listeners, names } = self else { return Ok(()) };
        network.restore_names(names.clone()).await.map_err(unattached)?;
        let listeners = match listeners.take() {
            Some(listeners) => listeners,
            None => listen(namespace).await?,
        };
        let _attachment = network.serve(listeners).map_err(unattached)?;
        *self = Self::Online { _attachment, network: network.clone() };
        Ok(())
    }

    pub(super) fn disconnect(&mut self) {
        if let Self::Online { network, .. } = self {
            *self = Self::Offline { listeners: None, names: network.names() };
        }
    }

    /// The name map for a checkpoint's manifest. Read it after the guest's memory is captured.
    pub(super) fn names(&self) -> Result<serde_json::Value> {
        let names = match self {
            Self::Offline { names, .. } => serde_json::to_value(names),
            Self::Online { network, .. } => serde_json::to_value(network.names()),
        };
        names.map_err(|error| Code::Internal.because(error))
    }
}
