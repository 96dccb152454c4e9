//! Accounts, read straight from `/etc/passwd` and `/etc/group`: a static program has no NSS.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use warren_protocol::FailureKind::{Invalid, UnknownUser};

use crate::failure::{Result, failure};

const MAX_DATABASE_BYTES: u64 = 4 << 20;

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: String,
}

impl User {
    /// Takes a name or a number, with an optional `:group`. Numbers and `root` need no entry.
    pub fn find(spec: &str) -> Result<Self> {
        if crate::volume::is_entered() {
            return Ok(Self::unlisted(rustix::process::geteuid().as_raw()));
        }
        Self::find_in(spec, &read_database("/etc/passwd"), &read_database("/etc/group"))
    }

    fn find_in(spec: &str, passwd: &str, group: &str) -> Result<Self> {
        let (name, group_name) = spec.split_once(':').unwrap_or((spec, ""));
        let accounts = || passwd.lines().filter_map(Self::parse);
        let mut user = accounts()
            .find(|user| user.name == name)
            .or_else(|| {
                let uid = well_known_id(name)?;
                Some(accounts().find(|user| user.uid == uid).unwrap_or_else(|| Self::unlisted(uid)))
            })
            .ok_or_else(|| failure(UnknownUser, format_args!("there is no user {name:?}")))?;

        let groups = || group.lines().filter_map(Group::parse);
        if !group_name.is_empty() {
            let listed = groups().find(|group| group.name == group_name).map(|group| group.gid);
            user.gid = listed.or_else(|| well_known_id(group_name)).ok_or_else(|| {
                failure(Invalid, format_args!("there is no group {group_name:?}"))
            })?;
        }
        let joined = groups().filter(|group| group.members.split(',').any(|m| m == user.name));
        user.groups = joined.map(|group| group.gid).chain([user.gid]).collect();
        user.groups.sort_unstable();
        user.groups.dedup();
        Ok(user)
    }

    fn parse(line: &str) -> Option<Self> {
        let [name, _, uid, gid, _, home, shell] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            name: name.into(),
            uid: parse_id(uid)?,
            gid: parse_id(gid)?,
            groups: Vec::new(),
            home: Path::new("/").join(home),
            shell: if shell.is_empty() { "/bin/sh" } else { shell }.into(),
        })
    }

    fn unlisted(uid: u32) -> Self {
        let (name, home) = if uid == 0 { ("root".into(), "/root") } else { (uid.to_string(), "/") };
        Self { name, uid, gid: uid, groups: Vec::new(), home: home.into(), shell: "/bin/sh".into() }
    }

    /// Makes `path` absolute. `..` is left to the kernel, which knows where links lead.
    pub fn resolve(&self, path: &str) -> Result<PathBuf> {
        if path.is_empty() || path.contains('\0') {
            return Err(failure(Invalid, format_args!("{path:?} is not a path")));
        }
        let path = Path::new(path);
        Ok(self.home.join(path.strip_prefix("~").unwrap_or(path)).components().collect())
    }
}

/// The names of all accounts and groups, read once for many files.
pub struct Names {
    users: BTreeMap<u32, String>,
    groups: BTreeMap<u32, String>,
}

impl Names {
    pub fn read() -> Self {
        let (passwd, group) = (read_database("/etc/passwd"), read_database("/etc/group"));
        // In reverse, so that the first entry wins when several share an id.
        let users = passwd.lines().rev().filter_map(User::parse);
        let groups = group.lines().rev().filter_map(Group::parse);
        Self {
            users: users.map(|user| (user.uid, user.name)).collect(),
            groups: groups.map(|group| (group.gid, group.name.into())).collect(),
        }
    }

    pub fn user(&self, uid: u32) -> String {
        self.users.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }

    pub fn group(&self, gid: u32) -> String {
        self.groups.get(&gid).cloned().unwrap_or_else(|| gid.to_string())
    }
}

/// Looks up group ids by name. `/etc/group` is read once for many devices.
pub struct Groups(String);

impl Groups {
    pub fn read() -> Self {
        Self(read_database("/etc/group"))
    }

    pub fn id(&self, name: &str) -> Option<u32> {
        let mut groups = self.0.lines().filter_map(Group::parse);
        groups.find(|group| group.name == name).map(|group| group.gid)
    }
}

struct Group<'a> {
    name: &'a str,
    gid: u32,
    members: &'a str,
}

impl<'a> Group<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.split(':');
        let (name, gid) = (fields.next()?, parse_id(fields.nth(1)?)?);
        Some(Self { name, gid, members: fields.next().unwrap_or_default() })
    }
}

fn well_known_id(name: &str) -> Option<u32> {
    if name == "root" { Some(0) } else { parse_id(name) }
}

/// To the kernel the largest id means "unchanged", which would leave a command running as root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// A missing or unreadable file reads as empty.
fn read_database(path: &str) -> String {
    let mut bytes = Vec::with_capacity(4096);
    if let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        let _ = file.take(MAX_DATABASE_BYTES).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(spec: &str) -> Result<User> {
        let passwd = "damaged\nbad:x:a:b:::\nada:x:1000:100:Ada:/home/ada:/bin/bash\n";
        User::find_in(spec, passwd, "sudo:x:27:bob,ada\nstaff:x:50:adam\n:::\n")
    }

    #[test]
    fn a_name_and_its_number_find_the_same_account_with_its_groups() {
        let ada = find("ada").unwrap();
        assert_eq!((ada.uid, ada.gid, &ada.groups[..]), (1000, 100, &[27, 100][..]));
        assert_eq!(find("1000").unwrap(), ada);
        assert_eq!(find("ada:staff").unwrap().gid, 50);
    }

    #[test]
    fn root_and_numbers_need_no_entry() {
        assert_eq!(find("root").unwrap().uid, 0);
        let user = find("7:8").unwrap();
        assert_eq!((user.uid, user.gid, user.home), (7, 8, "/".into()));
    }

    #[test]
    fn unknown_names_and_impossible_numbers_are_invalid() {
        for spec in ["", "bob", "bad", "ada:wheel", "-1", "4294967295", "0:4294967295"] {
            assert!(matches!(find(spec).unwrap_err().kind, Invalid | UnknownUser), "{spec}");
        }
    }

    #[test]
    fn relative_paths_and_the_tilde_start_at_home() {
        let ada = find("ada").unwrap();
        for (path, expected) in [
            ("~", "/home/ada"),
            (".", "/home/ada"),
            ("~//a/./b/", "/home/ada/a/b"),
            ("~draft", "/home/ada/~draft"),
            ("../b", "/home/ada/../b"),
            ("/etc/~", "/etc/~"),
        ] {
            assert_eq!(ada.resolve(path).unwrap().as_os_str(), expected);
        }
        assert!(ada.resolve("").is_err() && ada.resolve("a\0b").is_err());
    }
}
