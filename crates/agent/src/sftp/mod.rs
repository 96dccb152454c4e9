//! An SFTP server on standard input and output, for `scp` and `sftp` in images that have none. It
//! runs as an ordinary command, with its user's rights.
//!
//! It is our own because the libraries need an async runtime, which would lie in every guest's
//! memory, and take file names to be UTF-8.

mod wire;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions, ReadDir};
use std::io::{Error, ErrorKind, Read, Result, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, RenameFlags, Timespec, Timestamps};
use warren_files::files::confirm_writes;

use self::wire::{Attributes, Body, Fields};

/// The argument that makes the agent's program this server.
pub(crate) const NAME: &str = "sftp-server";
const PROTOCOL_VERSION: u32 = 3;
/// The most that OpenSSH's client takes.
const PACKET_BYTES: usize = 256 << 10;
const DATA_BYTES: usize = PACKET_BYTES - 1024;
const HANDLES: usize = 1024;
const NAMES_PER_REPLY: usize = 100;
const EXTENSIONS: [&str; 4] =
    ["posix-rename@openssh.com", "hardlink@openssh.com", "fsync@openssh.com", "limits@openssh.com"];

mod request {
    pub(super) const INIT: u8 = 1;
    pub(super) const OPEN: u8 = 3;
    pub(super) const CLOSE: u8 = 4;
    pub(super) const READ: u8 = 5;
    pub(super) const WRITE: u8 = 6;
    pub(super) const LSTAT: u8 = 7;
    pub(super) const FSTAT: u8 = 8;
    pub(super) const SETSTAT: u8 = 9;
    pub(super) const FSETSTAT: u8 = 10;
    pub(super) const OPENDIR: u8 = 11;
    pub(super) const READDIR: u8 = 12;
    pub(super) const REMOVE: u8 = 13;
    pub(super) const MKDIR: u8 = 14;
    pub(super) const RMDIR: u8 = 15;
    pub(super) const REALPATH: u8 = 16;
    pub(super) const STAT: u8 = 17;
    pub(super) const RENAME: u8 = 18;
    pub(super) const READLINK: u8 = 19;
    pub(super) const SYMLINK: u8 = 20;
    pub(super) const EXTENDED: u8 = 200;
}

#[derive(Clone, Copy)]
enum Kind {
    Version = 2,
    Status = 101,
    Handle = 102,
    Data = 103,
    Names = 104,
    Attributes = 105,
    Extended = 201,
}

type Reply = (Kind, Body);

#[derive(Default)]
struct Server {
    files: HashMap<u32, File>,
    folders: HashMap<u32, ReadDir>,
    last_handle: u32,
}

pub(crate) fn serve(mut input: impl Read, mut output: impl Write) -> Result<()> {
    let (mut server, mut buffer, mut length) = (Server::default(), vec![0; PACKET_BYTES], [0; 4]);
    loop {
        match input.read_exact(&mut length) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            read => read?,
        }
        let packet = buffer.get_mut(..u32::from_be_bytes(length) as usize);
        let packet = packet.ok_or_else(|| Error::other("a packet is too long"))?;
        input.read_exact(packet)?;
        let mut fields = Fields(packet);
        let ([request], id) = (fields.array()?, fields.u32()?);
        let (id, (kind, Body(body))) = match request {
            request::INIT => {
                let offer = |body: Body, name| body.bytes(name).bytes("1");
                (PROTOCOL_VERSION, (Kind::Version, EXTENSIONS.iter().fold(Body::default(), offer)))
            }
            _ => (id, server.answer(request, fields).unwrap_or_else(|error| failed(&error))),
        };
        let length = body.len() as u32 + 5;
        output.write_all(
            &[&length.to_be_bytes()[..], &[kind as u8], &id.to_be_bytes(), &body].concat(),
        )?;
        output.flush()?;
    }
}

impl Server {
    fn answer(&mut self, request: u8, mut fields: Fields<'_>) -> Result<Reply> {
        use request::*;
        let attributes = |file: Metadata| (Kind::Attributes, Body::default().attributes(&file));
        match request {
            OPEN => {
                let handle = self.next_handle()?;
                self.files
                    .insert(handle, open(fields.path()?, fields.u32()?, &fields.attributes()?)?);
                return Ok((Kind::Handle, Body::default().bytes(handle.to_be_bytes())));
            }
            OPENDIR => {
                let handle = self.next_handle()?;
                self.folders.insert(handle, fs::read_dir(fields.path()?)?);
                return Ok((Kind::Handle, Body::default().bytes(handle.to_be_bytes())));
            }
            READ => return read(self.file(&mut fields)?, fields.u64()?, fields.u32()?),
            READDIR => {
                return list(self.folders.get_mut(&handle(&mut fields)?).ok_or_else(not_open)?);
            }
            STAT => return fs::metadata(fields.path()?).map(attributes),
            LSTAT => return fs::symlink_metadata(fields.path()?).map(attributes),
            FSTAT => return self.file(&mut fields)?.metadata().map(attributes),
            REALPATH => return resolve(fields.path()?).map(name),
            READLINK => return fs::read_link(fields.path()?).map(name),

            CLOSE => {
                let handle = handle(&mut fields)?;
                match self.files.remove(&handle) {
                    Some(file) => confirm_writes(&file)?,
                    None => drop(self.folders.remove(&handle).ok_or_else(not_open)?),
                }
            }
            WRITE => {
                let (file, offset) = (self.file(&mut fields)?, fields.u64()?);
                file.write_all_at(fields.bytes()?, offset)?;
            }
            SETSTAT => change(fields.path()?, None, &fields.attributes()?)?,
            FSETSTAT => {
                let file = self.file(&mut fields)?;
                let path = format!("/proc/self/fd/{}", file.as_raw_fd());
                change(path.as_ref(), Some(file), &fields.attributes()?)?;
            }
            REMOVE => fs::remove_file(fields.path()?)?,
            RMDIR => fs::remove_dir(fields.path()?)?,
            MKDIR => {
                let path = fields.path()?;
                DirBuilder::new().mode(fields.attributes()?.mode.unwrap_or(0o777)).create(path)?;
            }
            RENAME => {
                rustix::fs::renameat_with(
                    CWD,
                    fields.path()?,
                    CWD,
                    fields.path()?,
                    RenameFlags::NOREPLACE,
                )?;
            }
            // Clients follow OpenSSH, which has the target first, and not the draft.
            SYMLINK => std::os::unix::fs::symlink(fields.path()?, fields.path()?)?,
            EXTENDED => match fields.bytes()? {
                b"posix-rename@openssh.com" => fs::rename(fields.path()?, fields.path()?)?,
                b"hardlink@openssh.com" => fs::hard_link(fields.path()?, fields.path()?)?,
                b"fsync@openssh.com" => self.file(&mut fields)?.sync_all()?,
                b"limits@openssh.com" => {
                    let limits =
                        [PACKET_BYTES, DATA_BYTES, DATA_BYTES, HANDLES].map(|it| it as u64);
                    return Ok((
                        Kind::Extended,
                        limits.into_iter().fold(Body::default(), Body::u64),
                    ));
                }
                _ => return Err(ErrorKind::Unsupported.into()),
            },
            _ => return Err(ErrorKind::Unsupported.into()),
        }
        Ok(status(0, "done"))
    }

    fn next_handle(&mut self) -> Result<u32> {
        if self.files.len() + self.folders.len() >= HANDLES {
            return Err(Error::other(format!("{HANDLES} files are already open")));
        }
        self.last_handle = self.last_handle.wrapping_add(1);
        Ok(self.last_handle)
    }

    fn file(&self, fields: &mut Fields<'_>) -> Result<&File> {
        self.files.get(&handle(fields)?).ok_or_else(not_open)
    }
}

fn handle(fields: &mut Fields<'_>) -> Result<u32> {
    Fields(fields.bytes()?).u32()
}

fn not_open() -> Error {
    Error::other("that handle is not open")
}

fn status(code: u32, message: &str) -> Reply {
    (Kind::Status, Body::default().u32(code).bytes(message).bytes("en"))
}

fn failed(error: &Error) -> Reply {
    let code = match error.kind() {
        ErrorKind::UnexpectedEof => 1,
        ErrorKind::NotFound | ErrorKind::NotADirectory => 2,
        ErrorKind::PermissionDenied => 3,
        ErrorKind::InvalidData => 5,
        ErrorKind::Unsupported => 8,
        _ => 4,
    };
    status(code, &error.to_string())
}

fn open(path: &Path, flags: u32, attributes: &Attributes) -> Result<File> {
    let [read, write] = [1, 2].map(|bit| flags & bit != 0);
    let others = [(4, libc::O_APPEND), (8, libc::O_CREAT), (16, libc::O_TRUNC), (32, libc::O_EXCL)];
    let others = others.into_iter().filter(|(bit, _)| flags & bit != 0).map(|(_, flag)| flag).sum();
    let mode = attributes.mode.unwrap_or(0o666);
    OpenOptions::new().read(read).write(write).custom_flags(others).mode(mode).open(path)
}

fn read(file: &File, offset: u64, length: u32) -> Result<Reply> {
    let mut data = vec![0; DATA_BYTES.min(length as usize)];
    match file.read_at(&mut data, offset)? {
        0 if length > 0 => Err(ErrorKind::UnexpectedEof.into()),
        length => Ok((Kind::Data, Body::default().bytes(&data[..length]))),
    }
}

fn list(folder: &mut ReadDir) -> Result<Reply> {
    let mut entries = Vec::new();
    while entries.len() < NAMES_PER_REPLY
        && let Some(entry) = folder.next().transpose()?
    {
        match entry.metadata() {
            // It was removed since the folder was read.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            file => entries.push((entry.file_name(), file?)),
        }
    }
    if entries.is_empty() {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let count = Body::default().u32(entries.len() as u32);
    let add = |body: Body, (name, file): &(std::ffi::OsString, Metadata)| {
        let line = format!(
            "{} {:>5} {:>5} {:>12} {}",
            mode_letters(file),
            file.uid(),
            file.gid(),
            file.len(),
            name.display()
        );
        body.bytes(name.as_bytes()).bytes(line).attributes(file)
    };
    Ok((Kind::Names, entries.iter().fold(count, add)))
}

/// As `ls -l` shows a file's kind and mode.
fn mode_letters(file: &Metadata) -> String {
    let kind = b"?pc?d?b?-?l?s???"[(file.mode() >> 12 & 15) as usize].into();
    let letters = "rwxrwxrwx".chars().zip((0..9).rev());
    let rights =
        letters.map(|(letter, bit)| if file.mode() >> bit & 1 == 1 { letter } else { '-' });
    [kind].into_iter().chain(rights).collect()
}

fn name(path: PathBuf) -> Reply {
    let path = path.as_os_str().as_bytes();
    (Kind::Names, Body::default().u32(1).bytes(path).bytes(path).u32(0))
}

/// The last part need not exist: `scp -r` resolves a folder that it is about to make.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = Path::new(".").join(path);
    fs::canonicalize(&path).or_else(|error| {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(error)?;
        Ok(fs::canonicalize(folder)?.join(name))
    })
}

/// A file that is `open` can be cut short even if its mode forbids writing.
fn change(path: &Path, open: Option<&File>, to: &Attributes) -> Result<()> {
    match (to.size, open) {
        (Some(size), Some(file)) => file.set_len(size)?,
        (Some(size), None) => OpenOptions::new().write(true).open(path)?.set_len(size)?,
        (None, _) => {}
    }
    if let Some((user, group)) = to.owner {
        std::os::unix::fs::chown(path, Some(user), Some(group))?;
    }
    if let Some(mode) = to.mode {
        fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))?;
    }
    if let Some((accessed, modified)) = to.times {
        let [last_access, last_modification] =
            [accessed, modified].map(|seconds| Timespec { tv_sec: seconds.into(), tv_nsec: 0 });
        let times = Timestamps { last_access, last_modification };
        rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(request: u8, Body(fields): Body) -> Vec<u8> {
        Body::default().bytes([&[request, 0, 0, 0, 7], &fields[..]].concat()).0
    }

    #[test]
    fn a_request_that_is_cut_short_is_refused_and_the_next_is_served() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new");
        let Body(whole) = Body::default().bytes(path.as_os_str().as_bytes()).u32(4).u32(0o700);
        for length in 0..=whole.len() {
            let input = packet(request::MKDIR, Body(whole[..length].to_vec())).repeat(2);
            let mut output = Vec::new();
            serve(&input[..], &mut output).unwrap();
            let mut replies = Fields(&output);
            let codes = [(); 2].map(|()| Fields(&replies.bytes().unwrap()[5..]).u32().unwrap());
            let is_whole = length == whole.len();
            assert_eq!(codes, if is_whole { [0, 4] } else { [5, 5] }, "{length}");
            assert_eq!(path.exists(), is_whole);
        }
    }

    #[test]
    fn a_packet_that_is_too_long_ends_the_session() {
        let error = serve(&u32::MAX.to_be_bytes()[..], Vec::new()).unwrap_err();
        assert_eq!(error.to_string(), "a packet is too long");
    }
}
