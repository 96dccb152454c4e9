//! Encrypts a remembered reply, which may hold a new API key or a command's output.
//!
//! The secret comes from the request's API key and idempotency key. The database holds only their
//! hashes, so a copy of it cannot decrypt a reply.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::error::Unspecified;
use ring::hkdf::{HKDF_SHA256, Salt};
use warren_model::{Code, Error, Result, random_bytes};

pub(super) struct Seal(LessSafeKey);

impl Seal {
    pub(super) fn new(api_key: &str, idempotency_key: &str) -> Result<Self> {
        let secret =
            Salt::new(HKDF_SHA256, b"warren remembered reply 1").extract(api_key.as_bytes());
        let context = [idempotency_key.as_bytes()];
        let key = secret.expand(&context, &CHACHA20_POLY1305).map_err(failed)?;
        Ok(Self(LessSafeKey::new(key.into())))
    }

    /// The nonce is random, since an idempotency key can be reused once it has expired.
    pub(super) fn close(&self, mut reply: Vec<u8>) -> Result<Vec<u8>> {
        let nonce = random_bytes::<NONCE_LEN>();
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut reply)
            .map_err(failed)?;
        reply.extend(nonce);
        Ok(reply)
    }

    pub(super) fn open(&self, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (reply, nonce) = sealed.split_last_chunk_mut()?;
        let reply =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), reply).ok()?;
        Some(reply.to_vec())
    }
}

fn failed(_: Unspecified) -> Error {
    Code::Internal.because("cannot encrypt the reply")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_opens_only_with_both_of_its_keys() {
        let sealed = Seal::new("api", "once").unwrap().close(b"secret".into()).unwrap();
        let open = |api_key, key| Seal::new(api_key, key).unwrap().open(sealed.clone());
        assert_eq!(open("api", "once"), Some(b"secret".into()));
        assert_eq!([open("other", "once"), open("api", "other")], [None, None]);
    }
}
