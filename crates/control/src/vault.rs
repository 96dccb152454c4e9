//! Keeps secrets out of the database: values are encrypted with a key that is stored elsewhere,
//! and API keys are hashed.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};
use warren_model::{Code, Result, random_bytes};

pub(crate) struct Vault(LessSafeKey);

/// The AEAD's associated data: a value that is moved to another row, or given other hosts, no
/// longer decrypts.
#[derive(Clone, Copy)]
pub(crate) struct Label<'a> {
    pub project: &'a str,
    pub name: &'a str,
    pub hosts: Option<&'a str>,
}

impl Label<'_> {
    fn bytes(self) -> Aad<String> {
        Aad::from([self.project, self.name, self.hosts.unwrap_or_default()].join("\0"))
    }
}

impl Vault {
    /// `None` unless the key has 32 bytes.
    pub(crate) fn new(key: &[u8]) -> Option<Self> {
        UnboundKey::new(&CHACHA20_POLY1305, key).ok().map(LessSafeKey::new).map(Self)
    }

    pub(crate) fn seal(&self, label: Label<'_>, value: String) -> Result<Vec<u8>> {
        let (nonce, mut sealed) = (random_bytes::<NONCE_LEN>(), value.into_bytes());
        self.0
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                label.bytes(),
                &mut sealed,
            )
            .map_err(|_| Code::Internal.because("cannot encrypt the secret"))?;
        sealed.extend(nonce);
        Ok(sealed)
    }

    pub(crate) fn open(&self, label: Label<'_>, mut sealed: Vec<u8>) -> Option<String> {
        let (value, nonce) = sealed.split_last_chunk_mut()?;
        let value =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), label.bytes(), value);
        String::from_utf8(value.ok()?.to_vec()).ok()
    }
}

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_with_its_key_and_its_label() {
        let vault = |name| Vault::new(&warren_cluster::derive_key(b"", name)).unwrap();
        let label = Label { project: "p", name: "n", hosts: Some("[]") };
        let sealed = vault("key").seal(label, "value".into()).unwrap();
        assert_eq!(vault("key").open(label, sealed.clone()).as_deref(), Some("value"));
        assert_eq!(vault("other").open(label, sealed.clone()), None);
        for other in [
            Label { project: "q", ..label },
            Label { name: "m", ..label },
            Label { hosts: None, ..label },
        ] {
            assert_eq!(vault("key").open(other, sealed.clone()), None);
        }
    }
}
