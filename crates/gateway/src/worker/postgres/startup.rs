//! The packets with which a PostgreSQL client opens a connection. Pure.

use crate::policy::Postgres;

/// PostgreSQL's own limit on the size of a startup packet.
pub(super) const LONGEST: usize = 10_000;
pub(super) const VERSION_3_0: u32 = 3 << 16;
const CANCEL: u32 = 80_877_102;
const SSL: u32 = 80_877_103;
const GSS: u32 = 80_877_104;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Packet {
    Ssl,
    Gss,
    /// Asks to cancel a query on another connection.
    Cancel {
        process: i32,
        key: i32,
    },
    Startup(Startup),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Startup {
    pub version: u32,
    parameters: Vec<(String, String)>,
}

/// Parses what follows a packet's length.
pub(crate) fn parse(packet: &[u8]) -> Option<Packet> {
    let (code, body) = packet.split_first_chunk()?;
    match (u32::from_be_bytes(*code), body) {
        (SSL, []) => Some(Packet::Ssl),
        (GSS, []) => Some(Packet::Gss),
        (CANCEL, &[a, b, c, d, e, f, g, h]) => Some(Packet::Cancel {
            process: i32::from_be_bytes([a, b, c, d]),
            key: i32::from_be_bytes([e, f, g, h]),
        }),
        (version, [pairs @ .., 0]) if version >> 16 == 3 => {
            let (mut rest, mut parameters) = (str::from_utf8(pairs).ok()?, Vec::new());
            while !rest.is_empty() {
                let (name, after) = rest.split_once('\0').filter(|(name, _)| !name.is_empty())?;
                let (value, after) = after.split_once('\0')?;
                parameters.push((name.to_owned(), value.to_owned()));
                rest = after;
            }
            Some(Packet::Startup(Startup { version, parameters }))
        }
        _ => None,
    }
}

impl Startup {
    fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.parameters.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    fn get(&self, wanted: &str) -> Option<&str> {
        self.pairs().find_map(|(name, value)| (name == wanted).then_some(value))
    }

    /// The login for the database that the guest asked for. A client that was given no database
    /// asks for its user's name, and gets the first login.
    pub(super) fn choose<'a>(&self, logins: &[&'a Postgres]) -> Option<&'a Postgres> {
        let (user, database) = (self.get("user"), self.get("database"));
        let named = logins.iter().filter(|login| database == Some(&login.database));
        let default = logins.first().filter(|_| database.is_none() || database == user);
        named.min_by_key(|login| user != Some(&login.user)).or(default).copied()
    }

    /// The guest's parameters with the rule's user and database, without replication or extensions.
    pub(crate) fn parameters_for<'a>(
        &'a self,
        login: &'a Postgres,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let is_setting = |(name, _): &(&str, &str)| {
            !["user", "database", "replication"].contains(name) && !is_extension(name)
        };
        [("user", &*login.user), ("database", &*login.database)]
            .into_iter()
            .chain(self.pairs().filter(is_setting))
    }

    pub(super) fn extensions(&self) -> Vec<&str> {
        self.pairs().map(|(name, _)| name).filter(|name| is_extension(name)).collect()
    }
}

fn is_extension(name: &str) -> bool {
    name.starts_with("_pq_.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_keeps_its_settings_but_chooses_no_identity() {
        let packet = b"\0\x03\0\0user\0root\0replication\0true\0TimeZone\0UTC\0user\0postgres\0\0";
        let Some(Packet::Startup(startup)) = parse(packet) else { panic!() };
        let login = Postgres { user: "app".into(), secret: "db".into(), database: "shop".into() };
        let sent: Vec<_> = startup.parameters_for(&login).collect();
        assert_eq!(sent, [("user", "app"), ("database", "shop"), ("TimeZone", "UTC")]);
        for end in 0..packet.len() {
            assert_eq!(parse(&packet[..end]), None, "{end}");
        }
    }
}
