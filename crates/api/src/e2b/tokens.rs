//! The access tokens of E2B's sandbox and volume routes.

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

    /// Names the key that asked for it, with which it ends.
    pub(super) fn for_volume(&self, volume: &str, key: &warren_model::Key) -> String {
        let claim = format!("{}.{}", key.id, key.created_at.as_millisecond());
        let tag = hmac::sign(&self.0, format!("volume {volume} {claim}").as_bytes());
        format!("{ACCESS_TOKEN_PREFIX}{claim}.{}", hex::encode(tag))
    }

    /// The id and creation time of the key behind a token for this volume.
    pub(super) fn key_behind<'a>(&self, volume: &str, token: &'a str) -> Option<(&'a str, i64)> {
        let (claim, tag) = token.strip_prefix(ACCESS_TOKEN_PREFIX)?.rsplit_once('.')?;
        hmac::verify(
            &self.0,
            format!("volume {volume} {claim}").as_bytes(),
            &hex::decode(tag).ok()?,
        )
        .ok()?;
        let (key, created_ms) = claim.split_once('.')?;
        Some((key, created_ms.parse().ok()?))
    }

    pub(super) fn came_from(&self, token: &str, grant: &Grant) -> bool {
        let tag = token.strip_prefix(ACCESS_TOKEN_PREFIX).and_then(|tag| hex::decode(tag).ok());
        tag.is_some_and(|tag| {
            hmac::verify(&self.0, grant.claim(&grant.sandbox).as_bytes(), &tag).is_ok()
        })
    }
}
