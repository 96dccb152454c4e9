//! Encrypts secrets, with a key that is kept apart from the database.

use std::path::Path;

use anyhow::Context;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use warren_model::{Code, Result, random_bytes};

use crate::data_dir::read_or_make;

pub(crate) struct Vault(LessSafeKey);

/// What a value is bound to. Moved to another row, or given other hosts, it no longer opens.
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
    /// Makes the key if there is none.
    pub(crate) fn load(path: &Path) -> anyhow::Result<Self> {
        let key = hex::decode(read_or_make(path, || hex::encode(random_bytes::<32>()))?);
        let key = key.ok().and_then(|key| UnboundKey::new(&CHACHA20_POLY1305, &key).ok());
        key.map(LessSafeKey::new).map(Self).with_context(|| {
            format!(
                "{} is damaged; restore it, or delete it and set every secret again",
                path.display()
            )
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_with_its_key_and_its_label() {
        let folder = tempfile::tempdir().unwrap();
        let vault = |file| Vault::load(&folder.path().join(file)).unwrap();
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
