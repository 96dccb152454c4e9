//! A gateway with no server around it.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use warren_gateway::{
    Authority, Config, Gateway, Held, NameMap, Network, Owner, Rules, Secret, SecretError,
    SecretValue,
};

pub(crate) const SECRET: &str = "0123456789abcdef0123456789abcdef";

/// Also returns the certificate that a guest would trust. `site` is the one address that it may dial.
pub(crate) async fn network(
    policy: Value,
    site: Ipv4Addr,
    roots: Vec<CertificateDer<'static>>,
) -> Result<(Network, String)> {
    let (authority, allow_internal) =
        (Authority::generate()?, vec![std::net::IpAddr::V4(site).into()]);
    let gateway = Gateway::new(Config { authority, allow_internal, proxy: None, roots });
    gateway.start(&["gateway"]).await?;
    let network = gateway.network(Arc::new(InMemory), NameMap::default());
    network.enforce(Rules::new(serde_json::from_value(policy)?)?, None);
    Ok((network, gateway.authority().certificate_pem().into()))
}

/// Has no database, so that only the gateway is measured.
struct InMemory;

#[async_trait]
impl Owner for InMemory {
    async fn secret(&self, _: &str) -> Result<Secret, SecretError> {
        Ok(Secret { value: SecretValue::new(SECRET), hosts: None })
    }

    async fn save_names(&self, _: NameMap) -> io::Result<()> {
        Ok(())
    }

    async fn ask(&self, _: Held, _: jiff::Timestamp) -> io::Result<bool> {
        Ok(false)
    }
}
