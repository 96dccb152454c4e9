use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use tar::Header;
use tempfile::TempDir;

use super::*;

/// A member, with none of the checks that the `tar` crate's builder makes.
fn member(kind: EntryType, name: &str, mode: u32, link: &str, contents: &[u8]) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(contents.len() as u64);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), contents].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

fn file(name: &str, contents: &str) -> Vec<u8> {
    member(EntryType::Regular, name, 0o644, "", contents.as_bytes())
}

fn link(name: &str, target: &str) -> Vec<u8> {
    member(EntryType::Symlink, name, 0o777, target, b"")
}

/// The folder `named`, beside `outside/precious`.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir_in("/tmp").unwrap());
        fs::create_dir(site.path("named")).unwrap();
        fs::create_dir(site.path("outside")).unwrap();
        fs::write(site.path("outside/precious"), "safe").unwrap();
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn list(&self, name: &str) -> Vec<String> {
        let entries = self.path(name).read_dir().unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Returns what was left out, or the error. Either way, nothing outside may have changed.
    fn unpack(&self, members: &[Vec<u8>]) -> Result<Vec<String>, String> {
        let mut left_out = Vec::new();
        let folder = Folder::create(&self.path("named")).unwrap();
        let outcome = folder
            .unpack(&members.concat()[..], |name, _| left_out.push(name.display().to_string()));
        assert_eq!(self.list(""), ["named", "outside"]);
        assert_eq!(self.list("outside"), ["precious"]);
        assert_eq!(self.read("outside/precious"), "safe");
        outcome.map(|()| left_out).map_err(|error| format!("{error:#}"))
    }
}

#[test]
fn files_folders_and_inner_links_arrive() {
    let site = Site::new();
    let large = "x".repeat(3 * HEADER_BYTES as usize + 1);
    let members = [
        member(EntryType::Directory, "./", 0o755, "", b""),
        member(EntryType::Directory, "read only", 0o500, "", b""),
        file("read only/é\n", &large),
        file("no/parents/yet", ""),
        link("no/parents/up", "../../read only/é\n"),
    ];
    assert_eq!(site.unpack(&members), Ok(vec![]));
    assert_eq!(site.read("named/no/parents/up"), large);
    assert_eq!(site.list("named/no/parents"), ["up", "yet"]);
}

#[test]
fn a_name_that_leads_out_is_refused() {
    let site = Site::new();
    let absolute = site.path("outside/new");
    for name in ["../outside/precious", "a/../../new", "..", absolute.to_str().unwrap()] {
        assert!(site.unpack(&[file(name, "evil")]).unwrap_err().contains("leads out"), "{name}");
    }
}

#[test]
fn a_link_that_leads_out_is_not_made_so_nothing_goes_through_it() {
    for target in ["../outside", "ABSOLUTE", "here/../outside", "./../outside"] {
        let site = Site::new();
        let target = target.replace("ABSOLUTE", site.path("outside").to_str().unwrap());
        let members = [link("here", "."), link("door", &target), file("door/precious", "evil")];
        assert_eq!(site.unpack(&members), Ok(vec!["door".into()]), "{target}");
        assert!(!site.path("named/door").is_symlink());
    }
}

#[test]
fn a_link_cannot_gain_depth_through_another() {
    let site = Site::new();
    let outcome = site.unpack(&[link("here", "."), link("here/door", "../outside")]);
    assert!(outcome.unwrap_err().contains("in the way"));
    assert_eq!(site.list("named"), ["here"]);
}

#[test]
fn a_link_that_was_there_is_never_followed() {
    let site = Site::new();
    symlink("../outside", site.path("named/door")).unwrap();
    symlink("../outside/precious", site.path("named/note")).unwrap();
    assert!(site.unpack(&[file("door/precious", "evil")]).unwrap_err().contains("in the way"));
    assert_eq!(site.unpack(&[file("note", "new")]), Ok(vec![]));
    assert_eq!(site.read("named/note"), "new");
}

#[test]
fn hard_links_are_neither_made_nor_written_through() {
    let site = Site::new();
    let hard = member(EntryType::Link, "twin", 0o644, "../outside/precious", b"");
    assert!(site.unpack(&[hard, file("twin", "evil")]).unwrap_err().contains("never sends"));
    assert!(site.list("named").is_empty());

    fs::hard_link(site.path("outside/precious"), site.path("named/twin")).unwrap();
    assert_eq!(site.unpack(&[file("twin", "new")]), Ok(vec![]));
    assert_eq!(site.read("named/twin"), "new");
}

#[test]
fn no_device_or_setuid_file_is_made() {
    let site = Site::new();
    let members = [
        member(EntryType::Char, "char", 0o666, "", b""),
        member(EntryType::Block, "block", 0o666, "", b""),
        member(EntryType::Fifo, "fifo", 0o666, "", b""),
        member(EntryType::Regular, "program", 0o7700, "", b"#!"),
        member(EntryType::Directory, "shared", 0o7700, "", b""),
    ];
    assert_eq!(site.unpack(&members).unwrap(), ["char", "block", "fifo"]);
    assert_eq!(site.list("named"), ["program", "shared"]);
    let mode = |name| site.path(name).metadata().unwrap().mode() & 0o7777;
    assert_eq!(["named/program", "named/shared"].map(mode), [0o700; 2]);
}

#[test]
fn an_archive_that_is_cut_off_leaves_the_old_file_and_no_draft() {
    let site = Site::new();
    fs::write(site.path("named/report"), "old").unwrap();
    let mut cut = file("report", "a longer, newer text");
    cut.truncate(512 + 8);
    assert!(site.unpack(&[cut]).unwrap_err().contains("ends in the middle"));
    assert_eq!(site.list("named"), ["report"]);
    assert_eq!(site.read("named/report"), "old");
}

#[test]
fn an_endless_name_is_refused_before_it_fills_memory() {
    let name = member(EntryType::GNULongName, "././@LongLink", 0, "", &vec![b'a'; 1 << 20]);
    let error = Site::new().unpack(&[name, file("short", "")]).unwrap_err();
    assert!(error.contains("header is too long"), "{error}");
}
