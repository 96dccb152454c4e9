//! The sandbox's name, and the files in `/etc` that carry it.
//!
//! The files are overwritten in place, which needs no free space on the disk. A file that cannot be
//! written is logged and skipped: a damaged `/etc` must not keep a sandbox from waking.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use warren_files::failure::{Context, Result};
use warren_protocol::{HOST_ADDRESS, HOSTS_MARK, Purpose, Wake};

use crate::tolerate;

/// Room for a hosts file that blocks a few hundred thousand names. A larger file is left alone.
const MAX_FILE_BYTES: u64 = 8 << 20;

pub(crate) fn set_host_name(wake: &Wake) -> Result<()> {
    rustix::system::sethostname(wake.hostname.as_bytes()).context("the host name")
}

pub(crate) fn write_files(wake: &Wake) {
    if wake.purpose != Purpose::Inspect {
        tolerate(update("/etc/hostname", |_| format!("{}\n", wake.hostname).into()));
        tolerate(update("/etc/machine-id", |_| format!("{}\n", wake.machine_id).into()));
        tolerate(update("/etc/hosts", |old| hosts(old, &wake.hostname)));
    }
}

pub(crate) fn write_resolver() -> Result<()> {
    fs::create_dir_all("/etc").context("/etc")?;
    update("/etc/resolv.conf", |_| format!("nameserver {HOST_ADDRESS}\n").into())
}

/// Our lines come last, so that a full disk loses them and not the user's.
fn hosts(old: &[u8], hostname: &str) -> Vec<u8> {
    let mut new = Vec::new();
    let mut names_localhost = false;
    for line in old.split_inclusive(|&byte| byte == b'\n') {
        let text = String::from_utf8_lossy(line);
        if !text.trim_end().ends_with(HOSTS_MARK) {
            let entry = text.split('#').next().unwrap_or_default();
            names_localhost |= entry.split_whitespace().any(|word| word == "localhost");
            new.extend(line.strip_suffix(b"\n").unwrap_or(line));
            new.push(b'\n');
        }
    }
    if !names_localhost {
        new.extend(b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n");
    }
    new.extend(format!("127.0.1.1\t{hostname} {HOSTS_MARK}\n").bytes());
    new
}

pub(crate) fn write(path: &str, text: &str) -> Result<()> {
    make_parent(path)?;
    update(path, |_| text.into())
}

pub(crate) fn make_parent(path: &str) -> Result<()> {
    Path::new(path).parent().map_or(Ok(()), fs::create_dir_all).context(path)
}

pub(crate) fn update(path: &str, change: impl FnOnce(&[u8]) -> Vec<u8>) -> Result<()> {
    let attempt = || -> io::Result<()> {
        // Images often link these files to somewhere that only their own init would fill.
        if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
            fs::remove_file(path)?;
        }
        let mut options = File::options();
        options.read(true).write(true).create(true).custom_flags(libc::O_NONBLOCK);
        let file = options.open(path)?;
        let mut old = Vec::new();
        if (&file).take(MAX_FILE_BYTES).read_to_end(&mut old)? as u64 == MAX_FILE_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let new = change(&old);
        if new != old {
            file.write_all_at(&new, 0)?;
        }
        if new.len() < old.len() {
            file.set_len(new.len() as u64)?;
        }
        Ok(())
    };
    attempt().context(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_and_the_users_lines_stay() {
        let mut file = hosts(b"", "first");
        file.extend(b"10.0.0.1 db # caf\xe9");
        let file = hosts(&file, "second");
        let expected = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
            10.0.0.1 db # caf\xe9\n127.0.1.1\tsecond # this sandbox\n";
        assert_eq!(file, expected);
    }
}
