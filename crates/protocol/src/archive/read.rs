//! Reads ustar, GNU and PAX archives, in bounded memory.

use std::io::{self, ErrorKind, Read, Seek};

use tar::{EntryType, Header};

use super::{BLOCK, Kind, MAX_PATH_BYTES, Member, XATTR_PREFIX, clean, invalid, shown};

/// The limit on all the extension records of one member.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;

/// Reading from it gives the content of the current member.
pub struct Reader<R> {
    source: R,
    position: u64,
    unread: u64,
    name_climbs: bool,
}

#[derive(Default)]
struct Extensions {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    modified: Option<u64>,
    xattrs: Vec<(String, Vec<u8>)>,
}

fn cut_off() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the archive is cut off")
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, position: 0, unread: 0, name_climbs: false }
    }

    /// Right after [`Self::next_member`], where that member's content starts.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether the current member's name had a `..` in it, before it was cleaned.
    pub fn name_climbs(&self) -> bool {
        self.name_climbs
    }

    /// Reads to EOF, so that a decompressor or hasher in the source can verify its checksum.
    pub fn finish(mut self) -> io::Result<R> {
        io::copy(&mut self.source, &mut io::sink())?;
        Ok(self.source)
    }

    /// The next member, with its [`clean`] path.
    pub fn next_member(&mut self) -> io::Result<Option<(Vec<u8>, Member)>> {
        let (mut extensions, mut allowance) = (Extensions::default(), MAX_EXTENSION_BYTES);
        while let Some(header) = self.next_header()? {
            let kind = header.entry_type();
            if !matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K') {
                let (path, member) = describe(&header, extensions)?;
                self.unread = member.size();
                self.name_climbs = path.split(|&byte| byte == b'/').any(|name| name == b"..");
                return Ok(Some((clean(&path), member)));
            }
            self.unread = header.entry_size()?;
            allowance = allowance
                .checked_sub(self.unread)
                .ok_or_else(|| invalid("a member's extended header is over 1 MiB"))?;
            let mut data = Vec::new();
            self.read_to_end(&mut data)?;
            let name = || data.split(|&byte| byte == 0).next().map(Vec::from);
            match kind {
                EntryType::GNULongName => extensions.path = name(),
                EntryType::GNULongLink => extensions.link = name(),
                EntryType::XHeader => extensions.read_pax(&data)?,
                _ => {}
            }
        }
        Ok(None)
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let padding = (self.position.wrapping_neg() % BLOCK) as usize;
        let mut bytes = Vec::with_capacity(2 * BLOCK as usize);
        (&mut self.source).take(padding as u64 + BLOCK).read_to_end(&mut bytes)?;
        self.position += bytes.len() as u64;
        // Some image tools write neither the last padding nor the closing blocks.
        let block = bytes.get(padding..).unwrap_or_default();
        if block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        if block.len() < BLOCK as usize {
            return Err(cut_off());
        }
        let header = Header::from_byte_slice(block).clone();
        let mut expected = header.clone();
        expected.set_cksum();
        if header.cksum().ok() != expected.cksum().ok() {
            return Err(invalid("it is not a tar archive, or is damaged"));
        }
        Ok(Some(header))
    }
}

impl<R: Read + Seek> Reader<R> {
    /// Passes over the current member's content, reading only its last byte.
    pub fn skip_content(&mut self) -> io::Result<()> {
        let distance = self.unread.saturating_sub(1);
        self.source.seek_relative(distance.try_into().map_err(|_| cut_off())?)?;
        self.position += distance;
        self.unread -= distance;
        io::copy(self, &mut io::sink()).map(drop)
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&mut self.source).take(self.unread).read(buffer)?;
        if count == 0 && self.unread > 0 && !buffer.is_empty() {
            return Err(cut_off());
        }
        self.unread -= count as u64;
        self.position += count as u64;
        Ok(count)
    }
}

fn describe(header: &Header, extensions: Extensions) -> io::Result<(Vec<u8>, Member)> {
    let path = extensions.path.unwrap_or_else(|| header.path_bytes().into());
    let link = extensions.link.or_else(|| header.link_name_bytes().map(Vec::from));
    let link = link.unwrap_or_default();
    if [&path, &link].iter().any(|name| name.len() > MAX_PATH_BYTES || name.contains(&0)) {
        return Err(invalid("a member's name is too long, or holds a NUL byte"));
    }
    let device = || -> io::Result<_> {
        Ok((header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0)))
    };
    let kind = match header.entry_type() {
        EntryType::Regular if path.ends_with(b"/") => Kind::Directory,
        EntryType::Regular | EntryType::Continuous => {
            Kind::File { size: extensions.size.map_or_else(|| header.entry_size(), Ok)? }
        }
        EntryType::Directory => Kind::Directory,
        EntryType::Symlink => Kind::Symlink(link),
        EntryType::Link => Kind::HardLink(clean(&link)),
        EntryType::Char => device().map(|(major, minor)| Kind::Character { major, minor })?,
        EntryType::Block => device().map(|(major, minor)| Kind::Block { major, minor })?,
        EntryType::Fifo => Kind::Fifo,
        other => {
            return Err(invalid(format!("{} has the unsupported type {other:?}", shown(&path))));
        }
    };
    // Some tools leave these fields blank. To the kernel the largest id means "unchanged".
    let id = |extended: Option<u64>, plain: io::Result<u64>| {
        let id = u32::try_from(extended.or(plain.ok()).unwrap_or(0)).ok();
        id.filter(|&id| id != u32::MAX)
            .ok_or_else(|| invalid(format!("{} has an impossible owner", shown(&path))))
    };
    let member = Member {
        kind,
        mode: header.mode()? & 0o7777,
        uid: id(extensions.uid, header.uid())?,
        gid: id(extensions.gid, header.gid())?,
        modified: extensions.modified.or(header.mtime().ok()).unwrap_or(0),
        xattrs: extensions.xattrs,
    };
    Ok((path, member))
}

impl Extensions {
    fn read_pax(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let (key, value) =
                take_record(&mut data).ok_or_else(|| invalid("an extended header is damaged"))?;
            let number = || str::from_utf8(value).ok()?.split('.').next()?.parse().ok();
            match key {
                "path" => self.path = Some(value.into()),
                "linkpath" => self.link = Some(value.into()),
                "size" => self.size = number(),
                "uid" => self.uid = number(),
                "gid" => self.gid = number(),
                "mtime" => self.modified = number(),
                _ if key.starts_with("GNU.sparse.") => {
                    return Err(invalid("sparse members are not supported"));
                }
                _ => {
                    let name = key.strip_prefix(XATTR_PREFIX);
                    self.xattrs.extend(name.map(|name| (name.into(), value.into())));
                }
            }
        }
        Ok(())
    }
}

/// A record is `LENGTH KEY=VALUE\n`, where the length counts all of it.
fn take_record<'a>(data: &mut &'a [u8]) -> Option<(&'a str, &'a [u8])> {
    let space = data.iter().position(|&byte| byte == b' ')?;
    let (record, rest) =
        data.split_at_checked(str::from_utf8(&data[..space]).ok()?.parse().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    *data = rest;
    Some((str::from_utf8(&pair[..equals]).ok()?, &pair[equals + 1..]))
}
