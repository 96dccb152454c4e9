//! The stored form of a sandbox's stand-in addresses.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::address::STAND_INS;
use crate::name::Name;

/// A sandbox's stand-in addresses, to be stored with it and with each of its checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct NameMap(pub(super) Vec<(Name, Ipv4Addr)>);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// The least recently used first.
    names: Vec<(Name, Ipv4Addr)>,
}

const VERSION: u32 = 1;

impl From<NameMap> for Stored {
    fn from(map: NameMap) -> Self {
        Self { version: VERSION, names: map.0 }
    }
}

impl TryFrom<Stored> for NameMap {
    type Error = String;

    fn try_from(Stored { version, names }: Stored) -> Result<Self, String> {
        if version != VERSION {
            return Err(format!("the name map has version {version}, not {VERSION}"));
        }
        match names.iter().find(|(_, address)| !STAND_INS.contains(address)) {
            Some((name, address)) => {
                Err(format!("{name} has {address}, which is not in {STAND_INS}"))
            }
            None => Ok(Self(names)),
        }
    }
}
