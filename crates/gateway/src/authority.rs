//! The installation's certificate authority, which guests trust and nothing else should.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use ring::digest::{SHA256, digest};
use ring::hmac;
use ring::rand::SystemRandom;
use russh::keys::ssh_key::certificate::{Builder, CertType};
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::keys::{Certificate, PrivateKey, ssh_key};
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::sign::any_ecdsa_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SigningKey};

use crate::limits;
use crate::name::Host;

const DAY: u64 = 24 * 60 * 60;
/// Checkpoints hold the authority's certificate, so it must outlast them all.
const AUTHORITY_LIFE: Duration = Duration::from_secs(20 * 365 * DAY);
/// Leaves are valid this long before and after they are issued, for guests with a wrong clock.
const SLACK: Duration = Duration::from_secs(30 * DAY);
const CACHE_TIME: Duration = Duration::from_secs(DAY);

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
    /// One key serves every leaf. It lasts as long as the process.
    leaf_key: KeyPair,
    leaf_signer: Arc<dyn SigningKey>,
    leaves: Mutex<HashMap<Host, (SystemTime, Arc<CertifiedKey>)>>,
}

#[derive(Debug, thiserror::Error)]
pub enum AuthorityError {
    #[error("cannot make a key or certificate: {0}")]
    Make(#[from] rcgen::Error),
    #[error("the certificate authority's PEM has no valid {0}")]
    Pem(&'static str),
    #[error("the certificate authority's key and certificate are not a pair made by Warren: {0}")]
    Unusable(#[from] rustls::Error),
}

impl Authority {
    pub fn generate() -> Result<Self, AuthorityError> {
        let key = KeyPair::generate()?;
        let certificate = authority_params(&key)?.self_signed(&key)?.pem();
        Self::new(certificate, key)
    }

    /// Reads what [`Authority::to_pem`] wrote.
    pub fn from_pem(pem: &str) -> Result<Self, AuthorityError> {
        let key = PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).ok();
        let key = key.and_then(|der| KeyPair::try_from(&der).ok());
        // Extract the certificate alone: this text goes into guests, and `pem` has the key too.
        let section = || {
            let (begin, end) = ("-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----");
            let (body, _) = pem.split_once(begin)?.1.split_once(end)?;
            Some(format!("{begin}{body}{end}\n"))
        };
        let certificate = section().ok_or(AuthorityError::Pem("certificate"))?;
        Self::new(certificate, key.ok_or(AuthorityError::Pem("private key"))?)
    }

    /// The certificate and its **private key**, for the server's own storage.
    pub fn to_pem(&self) -> String {
        format!("{}{}", self.certificate, self.issuer.key().serialize_pem())
    }

    /// The certificate alone, for guests' trust stores.
    pub fn certificate_pem(&self) -> &str {
        &self.certificate
    }

    /// The line for a guest's `known_hosts`, by which its ssh trusts the gateway as any host.
    pub fn ssh_known_hosts_line(&self) -> String {
        format!("@cert-authority * {} warren", self.ssh_key("authority").public_key().to_string())
    }

    /// The gateway's host key, and its certificate as `host`.
    pub(crate) fn ssh_host(&self, host: &Host) -> ssh_key::Result<(PrivateKey, Certificate)> {
        let (key, nonce) = (self.ssh_key("host"), warren_model::random_bytes::<16>());
        let until = (UNIX_EPOCH.elapsed().unwrap_or_default() + SLACK).as_secs();
        let mut builder = Builder::new(nonce, key.public_key().key_data().clone(), 0, until)?;
        builder.cert_type(CertType::Host)?.valid_principal(host.to_string())?;
        Ok((key, builder.sign(&self.ssh_key("authority"))?))
    }

    /// Derived from the authority's own key, so every node has the same, and nothing more is stored.
    fn ssh_key(&self, role: &str) -> PrivateKey {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, self.issuer.key().serialized_der());
        let mut seed = [0; 32];
        seed.copy_from_slice(
            hmac::sign(&secret, format!("warren ssh {role} 1").as_bytes()).as_ref(),
        );
        Ed25519Keypair::from_seed(&seed).into()
    }

    fn new(certificate: String, key: KeyPair) -> Result<Self, AuthorityError> {
        let root = CertificateDer::from_pem_slice(certificate.as_bytes())
            .map_err(|_| AuthorityError::Pem("certificate"))?;
        let leaf_key = KeyPair::generate()?;
        let leaf_signer =
            any_ecdsa_type(&PrivatePkcs8KeyDer::from(leaf_key.serialized_der()).into())?;
        let issuer = Issuer::new(authority_params(&key)?, key);
        let authority =
            Self { certificate, issuer, leaf_key, leaf_signer, leaves: Mutex::default() };

        // Detect a mismatched key and certificate now, rather than in every guest.
        let mut roots = RootCertStore::empty();
        roots.add(root)?;
        verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(&authority.issue("example.com".into())?)?,
            &roots,
            &[],
            UnixTime::now(),
            provider().signature_verification_algorithms.all,
        )?;
        Ok(authority)
    }

    pub(crate) fn leaf(&self, host: &Host) -> Result<Arc<CertifiedKey>, rcgen::Error> {
        if let Some((made, leaf)) = self.leaves.lock().get(host)
            && made.elapsed().is_ok_and(|age| age < CACHE_TIME)
        {
            return Ok(leaf.clone());
        }
        let chain = vec![self.issue(host.to_string())?];
        let leaf = Arc::new(CertifiedKey::new(chain, self.leaf_signer.clone()));
        let mut leaves = self.leaves.lock();
        if leaves.len() == limits::CERTIFICATES {
            leaves.clear();
        }
        leaves.insert(host.clone(), (SystemTime::now(), leaf.clone()));
        Ok(leaf)
    }

    /// Strict verifiers want the key identifiers, the usages and a subject that is not empty.
    fn issue(&self, host: String) -> Result<CertificateDer<'static>, rcgen::Error> {
        let mut params = params(vec![host], "Warren gateway", SLACK)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&self.leaf_key, &self.issuer)?.into())
    }
}

/// The subject follows from the key, so loading an authority needs no X.509 parser. Changing it
/// would orphan every stored authority.
fn authority_params(key: &KeyPair) -> Result<CertificateParams, rcgen::Error> {
    let id = hex::encode(&digest(&SHA256, key.public_key_raw()).as_ref()[..4]);
    let mut params = params(Vec::new(), &format!("Warren CA {id}"), AUTHORITY_LIFE)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn params(
    hosts: Vec<String>,
    subject: &str,
    life: Duration,
) -> Result<CertificateParams, rcgen::Error> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed().unwrap_or_default();
    let serial = ring::rand::generate::<[u8; 16]>(&SystemRandom::new())
        .map_err(|_| rcgen::Error::RingUnspecified)?;
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, subject);
    params.serial_number = Some(serial.expose().to_vec().into());
    (params.not_before, params.not_after) = (now - SLACK, now + life);
    Ok(params)
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, as docs/network.md says")]
pub(crate) fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_survives_storage_and_shows_guests_no_key() {
        let authority = Authority::generate().unwrap();
        let loaded = Authority::from_pem(&authority.to_pem()).unwrap();
        assert_eq!(loaded.certificate_pem(), authority.certificate_pem());
        assert_eq!(loaded.ssh_known_hosts_line(), authority.ssh_known_hosts_line());
        assert!(!loaded.certificate_pem().contains("PRIVATE"));
    }

    #[test]
    fn a_missing_or_foreign_key_is_refused() {
        let certificate = Authority::generate().unwrap().certificate;
        assert!(matches!(Authority::from_pem(&certificate), Err(AuthorityError::Pem(_))));
        let mixed = certificate + &KeyPair::generate().unwrap().serialize_pem();
        assert!(matches!(Authority::from_pem(&mixed), Err(AuthorityError::Unusable(_))));
    }

    #[test]
    fn leaves_are_cached_within_a_bound() {
        let authority = Authority::generate().unwrap();
        let leaf = |number: usize| authority.leaf(&Host::Address((number as u32).into())).unwrap();
        assert!(Arc::ptr_eq(&leaf(0), &leaf(0)));
        (0..=limits::CERTIFICATES).for_each(|number| drop(leaf(number)));
        assert!(authority.leaves.lock().len() <= limits::CERTIFICATES);
    }
}
