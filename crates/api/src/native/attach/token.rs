//! Attach tokens: `EXPIRY.SIGNATURE`, over one command of one sandbox. They are stored nowhere,
//! so they need no database and survive a restart.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::hmac::{self, HMAC_SHA256, Key};
use warren_model::{Code, Result};

pub(in crate::native) struct Tokens(Key);

impl Tokens {
    pub(in crate::native) fn new(key: &[u8]) -> Self {
        Self(Key::new(HMAC_SHA256, key))
    }

    /// Times are Unix seconds.
    pub(super) fn sign(&self, sandbox: &str, command: &str, expiry: i64) -> String {
        let signature = hmac::sign(&self.0, claim(sandbox, command, expiry).as_bytes());
        format!("{expiry}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }

    pub(super) fn check(&self, token: &str, sandbox: &str, command: &str, now: i64) -> Result<()> {
        match self.verified_expiry(token, sandbox, command) {
            Some(expiry) if now < expiry => Ok(()),
            Some(_) => Err(Code::Unauthenticated.because("the token has expired; get another from the command's `attach` route")),
            None => Err(Code::Unauthenticated.because("send this command's attach token, as `Authorization: Bearer TOKEN` or `?token=`; an API key does not open it")),
        }
    }

    fn verified_expiry(&self, token: &str, sandbox: &str, command: &str) -> Option<i64> {
        let (expiry, signature) = token.split_once('.')?;
        let (expiry, signature) =
            (expiry.parse().ok()?, BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?);
        // This compares in constant time.
        hmac::verify(&self.0, claim(sandbox, command, expiry).as_bytes(), &signature)
            .ok()
            .map(|()| expiry)
    }
}

/// The length keeps one id from running into the other.
fn claim(sandbox: &str, command: &str, expiry: i64) -> String {
    format!("{expiry} {} {sandbox} {command}", sandbox.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_opens_one_command_of_one_installation_until_it_expires() {
        let tokens = Tokens::new(b"here");
        let token = tokens.sign("sb", "cm", 100);
        assert_eq!(Tokens::new(b"here").check(&token, "sb", "cm", 99), Ok(()));

        assert!(tokens.check(&token, "sb", "cm", 100).unwrap_err().detail.contains("expired"));
        assert!(tokens.check(&token.replacen("100", "200", 1), "sb", "cm", 99).is_err());
        assert!(tokens.check(&token, "sb", "other", 99).is_err());
        assert!(tokens.check(&token, "other", "cm", 99).is_err());
        assert!(Tokens::new(b"elsewhere").check(&token, "sb", "cm", 99).is_err());
        assert!(
            (0..token.len()).all(|length| tokens.check(&token[..length], "sb", "cm", 99).is_err())
        );
    }
}
