//! A build's network access, which goes through the gateway.

use std::collections::BTreeMap;

use warren_gateway::Rules;
use warren_model::{HOST_PROJECT, ProjectId, Result};
use warren_node_api::{BuildNetwork, Tenant};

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
}
