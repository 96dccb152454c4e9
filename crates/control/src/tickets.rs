//! A ticket lets one node read one project's secrets, for as long as a build can take.

use ring::hmac::{self, HMAC_SHA256, Key};
use warren_cluster::derive_key;
use warren_model::{Code, ProjectId, Result};

use crate::db::now;

const LIFE_MS: i64 = 4 * 3_600_000;

pub(crate) struct Tickets(Key);

impl Tickets {
    pub(crate) fn new(installation_key: &str) -> Self {
        Self(Key::new(HMAC_SHA256, &derive_key(installation_key.as_bytes(), "warren ticket 1")))
    }

    pub(crate) fn issue(&self, project: &ProjectId, node: &str) -> String {
        let claim = format!("{project} {}", now() + LIFE_MS);
        format!(
            "{claim} {}",
            hex::encode(hmac::sign(&self.0, format!("{claim} {node}").as_bytes()))
        )
    }

    pub(crate) fn project(&self, ticket: &str, node: &str) -> Result<ProjectId> {
        let check = || {
            let (claim, tag) = ticket.rsplit_once(' ')?;
            hmac::verify(&self.0, format!("{claim} {node}").as_bytes(), &hex::decode(tag).ok()?)
                .ok()?;
            let (project, expiry) = claim.split_once(' ')?;
            (expiry.parse::<i64>().ok()? > now()).then(|| project.into())
        };
        check().ok_or_else(|| Code::Forbidden.because("the build's ticket is not valid"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_is_good_for_its_own_node_and_project_alone() {
        let tickets = Tickets::new("key");
        let ticket = tickets.issue(&"ours".into(), "one");
        assert_eq!(tickets.project(&ticket, "one").as_deref(), Ok("ours"));
        assert!(tickets.project(&ticket, "two").is_err());
        assert!(tickets.project(&ticket.replace("ours", "theirs"), "one").is_err());
    }
}
