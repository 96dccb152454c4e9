//! A build's network access: VMs go through the gateway, and image pulls obey its address rules.

use std::collections::BTreeMap;
use std::sync::Arc;

use warren_gateway::Rules;
use warren_model::{HOST_PROJECT, ProjectId, Result};
use warren_node_api::{BuildNetwork, Tenant};
use warren_recipe::{Access, AddressRule};

use super::Templates;
use crate::fleet::choice::ChosenNode;
use crate::tables::quotas;

/// The placeholder in each secret mount, by id: a secret's name, or the variable that its rule
/// sets.
pub(super) fn secret_placeholders(rules: &Rules) -> BTreeMap<String, String> {
    let named = rules.secrets().into_keys();
    let named = named.map(|name| (name.to_owned(), format!("warren-placeholder-{name}")));
    named.chain(rules.placeholders()).collect()
}

impl Templates {
    pub(crate) async fn tenant(&self, project: &ProjectId) -> Result<Tenant> {
        if project == HOST_PROJECT {
            return Ok(Tenant::default());
        }
        let quotas = quotas::of_project(&mut *self.db.read().await?, project).await?;
        Ok(Tenant { project: project.clone(), ceilings: quotas.into() })
    }

    pub(crate) fn build_network(
        &self,
        place: &ChosenNode,
        project: &ProjectId,
        rules: &Rules,
    ) -> BuildNetwork {
        BuildNetwork {
            policy: rules.policy().clone(),
            ticket: self.db.tickets.issue(project, &place.name),
        }
    }

    /// Plain HTTP is permitted only to internal addresses that the operator has allowed.
    pub(super) fn address_rule(&self) -> AddressRule {
        let gateway = self.gateway.clone();
        Arc::new(move |address| match gateway.is_internal(address) {
            false => Access::Https,
            true if gateway.is_opened(address) => Access::HttpsOrHttp,
            true => Access::Refused,
        })
    }
}
