//! Ids: two letters that tell the kind, then 100 random bits, all in lower-case letters and digits.

use rustix::rand::{GetRandomFlags, getrandom};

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

/// From the kernel's generator, so fit for keys.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    const { assert!(N <= 256, "the kernel may return fewer bytes than this") };
    let mut bytes = [0; N];
    let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "the kernel has no random numbers to give");
    bytes
}
