//! The access tokens of E2B's sandbox routes.

use ring::hmac::{self, HMAC_SHA256, Key};
use warren_control::Grant;

use crate::base::tokens::ACCESS_TOKEN_PREFIX;

/// A token is derived from a grant, so it is stored nowhere and lasts as long as that does.
#[derive(Clone)]
pub(super) struct Tokens(Key);

impl Tokens {
    pub(super) fn new(key: &[u8]) -> Self {
        Self(Key::new(HMAC_SHA256, key))
    }

    pub(super) fn of(&self, grant: &Grant) -> String {
        let tag = hmac::sign(&self.0, grant.claim(&grant.sandbox).as_bytes());
        format!("{ACCESS_TOKEN_PREFIX}{}", hex::encode(tag))
    }

    pub(super) fn came_from(&self, token: &str, grant: &Grant) -> bool {
        let tag = token.strip_prefix(ACCESS_TOKEN_PREFIX).and_then(|tag| hex::decode(tag).ok());
        tag.is_some_and(|tag| {
            hmac::verify(&self.0, grant.claim(&grant.sandbox).as_bytes(), &tag).is_ok()
        })
    }
}
