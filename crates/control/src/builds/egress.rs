//! What a build may reach: its VMs through the gateway, and its pulls by the gateway's rule.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use warren_gateway::{NameMap, NameStore, Network, Rules, Secret, SecretError, Secrets};
use warren_recipe::{Access, AddressRule};

use crate::Control;
use crate::books::Books;

impl Control {
    pub(crate) fn network_for_build(&self, project: &str, rules: Rules) -> Network {
        let account = Arc::new(Account { books: self.books.clone(), project: project.into() });
        let network = self.gateway.network(account.clone(), NameMap::default(), account);
        network.set_policy(rules);
        network
    }

    /// Only what the operator has opened may be spoken to in the clear.
    pub(super) fn address_rule(&self) -> AddressRule {
        let gateway = self.gateway.clone();
        Arc::new(move |address| match gateway.is_internal(address) {
            false => Access::Https,
            true if gateway.is_opened(address) => Access::HttpsOrHttp,
            true => Access::Refused,
        })
    }
}

struct Account {
    books: Arc<Books>,
    project: String,
}

#[async_trait]
impl Secrets for Account {
    async fn get(&self, name: &str) -> Result<Secret, SecretError> {
        let Books { db, vault, .. } = &*self.books;
        let found = async {
            crate::secrets::open(&mut *db.read().await?, vault, &self.project, name).await
        };
        let found =
            found.await.inspect_err(|error| tracing::warn!(name, %error, "cannot read a secret"));
        found.map_err(|_| SecretError::Unavailable)?.ok_or(SecretError::NotFound)
    }
}

#[async_trait]
impl NameStore for Account {
    /// A build's VM is never adopted, and its checkpoints carry their own names.
    async fn save(&self, _: NameMap) -> io::Result<()> {
        Ok(())
    }
}
