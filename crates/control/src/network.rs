//! A sandbox's network policy, and the log of what the gateway made of it.

use std::time::Duration;

use anyhow::Context;
use warren_gateway::{Authority, Gateway, Rules};
use warren_model::limits::POLICY_BYTES;
use warren_model::{Code, NetworkLog, Paging, Policy, Result};

use crate::data_dir::read_or_make;
use crate::db::json;
use crate::tables::sandboxes;
use crate::{Config, Control, Selected};

/// Makes the installation's certificate authority if it has none.
pub(crate) fn gateway(config: &Config) -> anyhow::Result<Gateway> {
    let (path, fresh) = (config.data_dir.authority(), Authority::generate()?);
    let authority = Authority::from_pem(&read_or_make(&path, || fresh.to_pem())?)
        .with_context(|| format!("cannot use {}; restore it from a backup", path.display()))?;
    Ok(Gateway::new(warren_gateway::Config::from_env(authority, config.allow_internal.clone())?)?)
}

pub(crate) fn check(policy: Policy) -> Result<Rules> {
    let invalid =
        |problem| Code::InvalidRequest.because(format!("in the network policy: {problem}"));
    let rules = Rules::new(policy).map_err(|error| invalid(error.to_string()))?;
    match json(rules.policy())?.len() {
        ..=POLICY_BYTES => Ok(rules),
        bytes => Err(invalid(format!("it has {bytes} bytes; the limit is {POLICY_BYTES}"))),
    }
}

impl Control {
    /// Returns once the policy is in force, for open connections too. It wakes nothing.
    pub async fn set_network(&self, selected: &Selected, policy: Policy) -> Result<Policy> {
        let rules = check(policy)?;
        let mut tx = self.books.db.write().await?;
        let old = sandboxes::get(&mut tx, selected.id()).await?.record.network;
        if let Err(refusal) = selected.caller.require_whole_project("widen its network policy")
            && !rules.narrows(&check(old)?)
        {
            return Err(refusal);
        }
        sandboxes::update_network(&mut tx, selected.id(), rules.policy()).await?;
        self.commit_and_refresh(tx, selected.id()).await.map_err(|error| {
            error
                .code
                .because(format!("the policy may not be in force yet, so send it again: {error}"))
        })?;
        Ok(rules.policy().clone())
    }

    /// Waits up to `wait` for there to be a decision after the cursor. It wakes nothing.
    pub async fn network_log(
        &self,
        selected: &Selected,
        paging: &Paging,
        wait: Duration,
    ) -> Result<NetworkLog> {
        let limit = paging.checked_limit()? as usize;
        let after = paging.cursor.as_deref().map_or(Ok(0), str::parse).map_err(|_| {
            Code::InvalidRequest
                .because("`cursor` is not one of this log's; pass a `next_cursor` unchanged")
        })?;
        let network = self.node.network(selected.id()).await?;
        let following = tokio::time::timeout(wait, network.log().follow(after, limit));
        let page = match self.stopping.run_until_cancelled(following).await {
            Some(Ok(page)) => page,
            _ => network.log().page(after, limit),
        };
        Ok(NetworkLog {
            items: page.decisions,
            next_cursor: page.next.to_string(),
            missed: page.missed,
        })
    }
}
