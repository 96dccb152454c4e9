//! The gateway as an SSH client, up to the moment that the host accepts its key.

use russh::client::{self, Handle};
use russh::keys::{
    Algorithm, HashAlg, PrivateKey, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate,
};
use tokio::time::timeout;

use crate::limits;
use crate::policy::SshRule;
use crate::verdict::{Kind, Reason, Verdict};
use crate::worker::admitted::Connection;
use crate::worker::stream::Stream;

/// Accepts a host only if it has this key.
pub(super) struct Pinned(PublicKey);

impl client::Handler for Pinned {
    type Error = russh::Error;

    async fn check_server_key(
        &mut self,
        shown: &PublicKeyOrCertificate,
    ) -> Result<bool, Self::Error> {
        Ok(
            matches!(shown, PublicKeyOrCertificate::PublicKey { key, .. } if key.key_data() == self.0.key_data()),
        )
    }
}

pub(super) async fn log_in(connection: &Connection) -> Result<Handle<Pinned>, Verdict> {
    let Connection { sandbox, target, .. } = connection;
    let grant = sandbox.rules().decide(target)?;
    let rule =
        grant.injections.iter().filter(|rule| rule.is_for(target)).find_map(|rule| rule.ssh());
    let rule = rule.ok_or_else(|| Verdict::new(Reason::Revoked, "the policy changed"))?;
    let secret = sandbox.secret(&rule.secret).await?;
    secret.check_target(&rule.secret, target)?;
    let key = secret.private_key(&rule.secret)?;

    let (stream, _) = connection.dial().await?;
    let failed = |why: String| Verdict::new(Reason::UpstreamFailed, why);
    match timeout(limits::HANDSHAKE_TIME, authenticate(stream, rule, key)).await {
        Ok(Ok(Some(upstream))) => {
            let verdict = Verdict::new(Reason::Injected, format!("logged in as {}", rule.user));
            connection.record(Kind::Connection, &verdict.by(&grant.entry));
            Ok(upstream)
        }
        Ok(Ok(None)) => {
            Err(failed(format!("the host refused secret {} for {}", rule.secret, rule.user)))
        }
        Ok(Err(
            russh::Error::UnknownKey
            | russh::Error::NoCommonAlgo { kind: russh::AlgorithmKind::Key, .. },
        )) => Err(Verdict::new(
            Reason::UpstreamHostKey,
            "the host does not have the policy's host_key",
        )),
        Ok(Err(error)) => Err(failed(format!("the login failed: {error}"))),
        Err(_) => Err(failed("the login timed out".into())),
    }
}

/// `None` if the host refuses the key.
async fn authenticate(
    stream: Stream,
    rule: &SshRule,
    key: PrivateKey,
) -> Result<Option<Handle<Pinned>>, russh::Error> {
    // A host has several keys, and must show the kind that is pinned.
    let kinds = match rule.host_key.algorithm() {
        Algorithm::Rsa { .. } => [HashAlg::Sha512, HashAlg::Sha256]
            .map(|hash| Algorithm::Rsa { hash: Some(hash) })
            .into(),
        kind => vec![kind],
    };
    let mut config = client::Config::default();
    (config.preferred.key, config.window_size) = (kinds.into(), limits::SSH_WINDOW_BYTES);
    let mut upstream =
        client::connect_stream(config.into(), stream, Pinned(rule.host_key.clone())).await?;
    let hash = match key.algorithm().is_rsa() {
        true => upstream.best_supported_rsa_hash().await?.flatten().or(Some(HashAlg::Sha256)),
        false => None,
    };
    let key = PrivateKeyWithHashAlg::new(key.into(), hash);
    let outcome = upstream.authenticate_publickey(&rule.user, key).await?;
    Ok(outcome.success().then_some(upstream))
}
