//! Attach tokens: `EXPIRY.KEY.KEY_TIME.SIGNATURE`, over one command of one sandbox. They are stored
//! nowhere, and name the key that they came from, so they survive a restart and end with that key.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::hmac::{self, HMAC_SHA256, Key};
use warren_model::{Code, Error, Result};

pub(super) struct Tokens(Key);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Token<'a> {
    /// In Unix seconds.
    pub expiry: i64,
    pub key_id: &'a str,
    /// Tells a replaced admin key from its successor, which has the same id.
    pub key_created_ms: i64,
}

impl Tokens {
    pub(super) fn new(key: &[u8]) -> Self {
        Self(Key::new(HMAC_SHA256, key))
    }

    pub(super) fn sign(&self, sandbox: &str, command: &str, token: Token<'_>) -> String {
        let fields = format!("{}.{}.{}", token.expiry, token.key_id, token.key_created_ms);
        let signature = hmac::sign(&self.0, claim(sandbox, command, &fields).as_bytes());
        format!("{fields}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }

    /// Checks the signature and the expiry. The caller must check that the key is still valid.
    pub(super) fn check<'a>(
        &self,
        text: &'a str,
        sandbox: &str,
        command: &str,
        now: i64,
    ) -> Result<Token<'a>> {
        match self.verified(text, sandbox, command) {
            Some(token) if now < token.expiry => Ok(token),
            Some(_) => Err(expired()),
            None => Err(Code::Unauthenticated.because("send this command's attach token, as `Authorization: Bearer TOKEN` or `?token=`; an API key does not open it")),
        }
    }

    fn verified<'a>(&self, text: &'a str, sandbox: &str, command: &str) -> Option<Token<'a>> {
        let (fields, signature) = text.rsplit_once('.')?;
        let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?;
        // This compares in constant time.
        hmac::verify(&self.0, claim(sandbox, command, fields).as_bytes(), &signature).ok()?;
        let (expiry, rest) = fields.split_once('.')?;
        let (key_id, key_created_ms) = rest.split_once('.')?;
        Some(Token {
            expiry: expiry.parse().ok()?,
            key_id,
            key_created_ms: key_created_ms.parse().ok()?,
        })
    }
}

pub(super) fn expired() -> Error {
    Code::Unauthenticated.because(
        "the token has expired, or its key is gone; get another from the command's `attach` route",
    )
}

/// The lengths keep one part from running into the next.
fn claim(sandbox: &str, command: &str, fields: &str) -> String {
    format!("{} {} {fields} {sandbox} {command}", fields.len(), sandbox.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_opens_one_command_of_one_installation_until_it_expires() {
        let (tokens, signed) =
            (Tokens::new(b"here"), Token { expiry: 100, key_id: "ky", key_created_ms: 7 });
        let token = tokens.sign("sb", "cm", signed);
        assert_eq!(Tokens::new(b"here").check(&token, "sb", "cm", 99), Ok(signed));

        assert_eq!(tokens.check(&token, "sb", "cm", 100), Err(expired()));
        assert!(tokens.check(&token.replacen("100", "200", 1), "sb", "cm", 99).is_err());
        assert!(tokens.check(&token.replacen("ky", "admin", 1), "sb", "cm", 99).is_err());
        assert!(tokens.check(&token, "sb", "other", 99).is_err());
        assert!(tokens.check(&token, "other", "cm", 99).is_err());
        assert!(Tokens::new(b"elsewhere").check(&token, "sb", "cm", 99).is_err());
        assert!(
            (0..token.len()).all(|length| tokens.check(&token[..length], "sb", "cm", 99).is_err())
        );
    }
}
