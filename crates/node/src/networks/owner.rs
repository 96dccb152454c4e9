//! What the gateway needs of a sandbox or a build: secrets, a place for names, and a person to ask.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use warren_gateway::{NameMap, Secret, SecretError, SecretValue};
use warren_model::{Held, IdKind};
use warren_node_api::{NewApproval, Owner, RecordStore};

/// The node's pending approvals, by id.
pub(super) type Waiting = Mutex<HashMap<String, oneshot::Sender<bool>>>;

pub(super) struct OwnerRecords {
    pub records: Arc<dyn RecordStore>,
    pub owner: Owner,
    pub waiting: Arc<Waiting>,
}

#[async_trait]
impl warren_gateway::Owner for OwnerRecords {
    async fn secret(&self, name: &str) -> Result<Secret, SecretError> {
        let found = self.records.secret(&self.owner, name).await.map_err(|error| {
            tracing::warn!(name, %error, "cannot read a secret");
            SecretError::Unavailable
        })?;
        let secret = found.ok_or(SecretError::NotFound)?;
        let hosts = secret.hosts.map(|hosts| hosts.iter().map(|host| host.parse()).collect());
        let hosts = hosts.transpose().map_err(|_| SecretError::Unavailable)?;
        Ok(Secret { value: SecretValue::new(secret.value), hosts })
    }

    async fn save_names(&self, names: NameMap) -> io::Result<()> {
        match &self.owner {
            Owner::Sandbox(id) => {
                self.records.save_names(id, names).await.map_err(io::Error::other)
            }
            // A build's VM is never adopted, and its checkpoints carry their own name maps.
            Owner::Build(_) => Ok(()),
        }
    }

    async fn ask(&self, held: Held, expires_at: Timestamp) -> io::Result<bool> {
        let Owner::Sandbox(sandbox) = self.owner.clone() else {
            return Err(io::Error::other("a build cannot wait for approval"));
        };
        let (id, (mut reply, answer)) = (IdKind::Approval.generate(), oneshot::channel());
        let (decide, decided) = oneshot::channel();
        self.waiting.lock().insert(id.clone(), decide);
        let (records, waiting) = (self.records.clone(), self.waiting.clone());
        // In a task, which outlasts the caller in order to close the record.
        tokio::spawn(async move {
            let approval = NewApproval { id: id.clone(), held, expires_at };
            let deciding = match records.open_approval(&sandbox, approval).await {
                Ok(()) => tokio::select! {
                    decision = decided => decision.ok(),
                    () = reply.closed() => None,
                },
                Err(error) => {
                    tracing::warn!(%error, "cannot record a request for approval");
                    None
                }
            };
            waiting.lock().remove(&id);
            if let Some(is_approved) = deciding {
                let _ = reply.send(is_approved);
            } else {
                drop(reply);
                // If this fails, the record expires by itself.
                let _ = records.close_approval(&sandbox, &id).await;
            }
        });
        answer.await.map_err(|_| io::Error::other("the request could not be recorded"))
    }
}
