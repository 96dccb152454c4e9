//! What a build may reach: its VMs through the gateway, and its pulls by the gateway's rule.

use std::sync::Arc;

use warren_gateway::Rules;
use warren_node::Allowance;
use warren_recipe::{Access, AddressRule};

use crate::Control;
use crate::fleet::Place;

impl Control {
    pub(crate) fn allowance(&self, place: &Place, project: &str, rules: &Rules) -> Allowance {
        Allowance {
            policy: rules.policy().clone(),
            ticket: self.books.tickets.issue(project, &place.name),
        }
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
