//! Secrets, whose values go in and never come out.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, de};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    pub name: String,
    /// The only hosts that it may go to. Null for any that a policy names.
    pub hosts: Option<Vec<String>>,
    /// Rises each time that it is set.
    pub version: u32,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSecret {
    /// One line of up to 16 KiB, or an SSH private key without a passphrase.
    #[serde(deserialize_with = "unquoted")]
    #[schema(min_length = 1, max_length = 16384)]
    pub value: String,
    /// The only hosts that it may go to, written as in a policy: `*` is any. If absent, a secret
    /// that exists keeps its own, and a new one may go to any.
    pub hosts: Option<Vec<String>>,
    /// Labels, which are not secret. If absent, a secret that exists keeps its own.
    pub metadata: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateSecret {
    /// The only hosts that it may go to, written as in a policy: `*` is any.
    pub hosts: Vec<String>,
}

impl fmt::Debug for SetSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SetSecret").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

/// Serde's own error would quote a value of the wrong type, such as a PIN sent as a number.
fn unquoted<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    String::deserialize(deserializer).map_err(|_| de::Error::custom("expected a string"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_shows_in_no_error_and_no_debug_output() {
        let error = serde_json::from_str::<SetSecret>(r#"{"value": 987654}"#).unwrap_err();
        let parsed = serde_json::from_str::<SetSecret>(r#"{"value": "987654"}"#).unwrap();
        assert!(!format!("{error} {parsed:?}").contains("987654"));
    }
}
