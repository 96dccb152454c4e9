//! An installation's root secrets: files on one machine, and an encrypted row in a cluster.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sqlx::{query, query_scalar};
use warren_cluster::derive_key;
use warren_gateway::Authority;
use warren_model::random_bytes;

use crate::DataDir;
use crate::access::keys;
use crate::data_dir::read_or_make;
use crate::db::{Connection, json};
use crate::vault::{Label, Vault};

const SECRET_CHARS: usize = 32;
const LABEL: Label<'static> = Label { project: "", name: "installation", hosts: None };

#[derive(Serialize, Deserialize)]
pub(crate) struct Installation {
    pub admin_key: String,
    /// Signs tokens.
    pub key: String,
    /// Encrypts secrets.
    secrets_key: String,
    /// The certificate authority that guests trust, with its private key.
    pub authority: String,
}

impl Installation {
    pub(crate) fn generate() -> Result<Self> {
        Ok(Self {
            admin_key: keys::generate(),
            key: hex::encode(random_bytes::<32>()),
            secrets_key: hex::encode(random_bytes::<32>()),
            authority: Authority::generate()?.to_pem(),
        })
    }

    /// Reads the secrets, and generates any that the directory lacks.
    pub(crate) fn from_files(data_dir: &DataDir) -> Result<Self> {
        let fresh = Self::generate()?;
        let found = Self {
            key: read_or_make(&data_dir.installation_key(), || fresh.key)?,
            admin_key: read_or_make(&data_dir.admin_key(), || fresh.admin_key)?,
            secrets_key: read_or_make(&data_dir.secrets_key(), || fresh.secrets_key)?,
            authority: read_or_make(&data_dir.authority(), || fresh.authority)?,
        };
        ensure!(
            found.key.len() >= 64 && found.admin_key.len() >= SECRET_CHARS,
            "admin.key or installation.key is too short to be safe; delete it, and a new one is made"
        );
        Ok(found)
    }

    /// `None` if the database has none yet.
    pub(crate) async fn load(
        db: &mut Connection,
        cluster_key: &str,
        previous_key: Option<&str>,
    ) -> Result<Option<Self>> {
        let vaults = [Some(sealer(cluster_key)?), previous_key.map(sealer).transpose()?];
        let sealed: Option<Vec<u8>> =
            query_scalar("SELECT sealed FROM installation").fetch_optional(db).await?;
        let Some(sealed) = sealed else { return Ok(None) };
        let opened = vaults.iter().flatten().find_map(|vault| vault.open(LABEL, sealed.clone()));
        let opened =
            opened.context("the cluster key is not the one that this database was made with; to change it, give the old one as --previous-cluster-key")?;
        Ok(Some(serde_json::from_str(&opened)?))
    }

    pub(crate) async fn store(&self, db: &mut Connection, cluster_key: &str) -> Result<()> {
        ensure!(
            self.admin_key.len() >= SECRET_CHARS,
            "the admin key must have at least {SECRET_CHARS} characters"
        );
        let sql = "INSERT INTO installation (id, sealed) VALUES (1, $1) ON CONFLICT (id) DO UPDATE SET sealed = $1";
        query(sql).bind(sealer(cluster_key)?.seal(LABEL, json(self)?)?).execute(db).await?;
        Ok(())
    }

    pub(crate) fn vault(&self) -> Result<Vault> {
        (hex::decode(&self.secrets_key).ok().and_then(|key| Vault::new(&key)))
            .context("secrets.key is damaged; restore it, or delete it and set every secret again")
    }

    pub(crate) fn authority(&self) -> Result<Authority> {
        Authority::from_pem(&self.authority)
            .context("cannot use authority.pem; restore it from a backup")
    }
}

fn sealer(cluster_key: &str) -> Result<Vault> {
    ensure!(
        cluster_key.len() >= SECRET_CHARS,
        "the cluster key must have at least {SECRET_CHARS} characters; make one with `openssl rand -hex 32`"
    );
    Vault::new(&derive_key(cluster_key.as_bytes(), "warren installation 1")).context("no key")
}
