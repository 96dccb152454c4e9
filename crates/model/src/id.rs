//! Ids: two letters that tell the kind, then 100 random bits, all in lower-case letters and digits.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const RANDOM_LETTERS: usize = 20;

#[derive(Clone, Copy, Debug)]
pub enum IdKind {
    Sandbox,
    Checkpoint,
    Operation,
    Command,
    Project,
    Key,
    Template,
    Vm,
    Replica,
    Step,
    Webhook,
    Approval,
    Volume,
}

impl IdKind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Sandbox => "sb",
            Self::Checkpoint => "cp",
            Self::Operation => "op",
            Self::Command => "cm",
            Self::Project => "pr",
            Self::Key => "ky",
            Self::Template => "tp",
            Self::Vm => "vm",
            Self::Replica => "rp",
            Self::Step => "st",
            Self::Webhook => "wh",
            Self::Approval => "ap",
            Self::Volume => "vl",
        }
    }

    pub fn generate(self) -> String {
        let letters = random_bytes::<RANDOM_LETTERS>().map(|byte| ALPHABET[usize::from(byte % 32)]);
        self.prefix().chars().chain(letters.map(char::from)).collect()
    }

    pub fn matches(self, text: &str) -> bool {
        text.strip_prefix(self.prefix()).is_some_and(|rest| {
            rest.len() == RANDOM_LETTERS && rest.bytes().all(|byte| ALPHABET.contains(&byte))
        })
    }
}

/// Gives each kind of id a type, so that one cannot be passed for another. On the wire and in the
/// database it is plain text.
macro_rules! ids {
    ($($name:ident: $kind:ident,)*) => {$(
        #[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(String);

        impl $name {
            pub fn generate() -> Self {
                Self(IdKind::$kind.generate())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl<Text: Into<String>> From<Text> for $name {
            fn from(text: Text) -> Self {
                Self(text.into())
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, formatter)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, formatter)
            }
        }

        #[cfg(feature = "sqlx")]
        crate::sql::text_column!($name);
    )*};
}

ids! {
    SandboxId: Sandbox,
    CheckpointId: Checkpoint,
    OperationId: Operation,
    ProjectId: Project,
    VmId: Vm,
    StepId: Step,
}

/// Owns the VMs that belong to no project: those of built-in templates, and of the host's own checks.
pub const HOST_PROJECT: &ProjectId = &ProjectId(String::new());

/// Bytes from the kernel's CSPRNG, suitable for keys.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    const { assert!(N <= 256, "the kernel may return fewer bytes than this") };
    let mut bytes = [0; N];
    let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "the kernel has no random numbers to give");
    bytes
}
