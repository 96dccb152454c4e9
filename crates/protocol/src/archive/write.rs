//! Writes GNU archives, with PAX records only for xattrs: some readers cut a PAX name short at a
//! newline. The same members always give the same bytes.

use std::io::{self, Read, Write};

use tar::{EntryType, Header};

use super::{BLOCK, Kind, Member, XATTR_PREFIX, invalid, shown};

pub struct Writer<W>(W);

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self(out)
    }

    /// `content` is read only for a file, and must be at least as long as `member` says.
    pub fn append(&mut self, path: &[u8], member: &Member, content: impl Read) -> io::Result<()> {
        let (kind, link, (major, minor)) = match &member.kind {
            Kind::File { .. } => (EntryType::Regular, &[][..], (0, 0)),
            Kind::Directory => (EntryType::Directory, &[][..], (0, 0)),
            Kind::Symlink(target) => (EntryType::Symlink, &target[..], (0, 0)),
            Kind::HardLink(target) => (EntryType::Link, &target[..], (0, 0)),
            Kind::Character { major, minor } => (EntryType::Char, &[][..], (*major, *minor)),
            Kind::Block { major, minor } => (EntryType::Block, &[][..], (*major, *minor)),
            Kind::Fifo => (EntryType::Fifo, &[][..], (0, 0)),
        };
        let xattr =
            |(name, value): &(String, Vec<u8>)| record(&format!("{XATTR_PREFIX}{name}"), value);
        let records: Vec<_> = member.xattrs.iter().flat_map(xattr).collect();
        if !records.is_empty() {
            self.extend(Header::new_ustar(), EntryType::XHeader, &records)?;
        }
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        let name = if path.is_empty() { b"." } else { path };
        for (long, text, field) in [
            (EntryType::GNULongName, name, &mut fields.name),
            (EntryType::GNULongLink, link, &mut fields.linkname),
        ] {
            let length = text.len().min(field.len());
            field[..length].copy_from_slice(&text[..length]);
            if length < text.len() {
                self.extend(Header::new_gnu(), long, &[text, b"\0"].concat())?;
            }
        }
        header.set_mode(member.mode);
        header.set_uid(member.uid.into());
        header.set_gid(member.gid.into());
        header.set_mtime(member.modified);
        header.set_device_major(major)?;
        header.set_device_minor(minor)?;
        if self.put(header, kind, member.size(), content)? < member.size() {
            return Err(invalid(format!("{} shrank while it was read", shown(path))));
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.0.write_all(&[0; 2 * BLOCK as usize])?;
        self.0.flush()?;
        Ok(self.0)
    }

    /// Writes an extension record (PAX, or a GNU long name) for the member that follows.
    fn extend(&mut self, mut header: Header, kind: EntryType, data: &[u8]) -> io::Result<()> {
        header.set_path("@extension")?;
        self.put(header, kind, data.len() as u64, data).map(drop)
    }

    fn put(
        &mut self,
        mut header: Header,
        kind: EntryType,
        size: u64,
        content: impl Read,
    ) -> io::Result<u64> {
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        self.0.write_all(header.as_bytes())?;
        let copied = io::copy(&mut content.take(size), &mut self.0)?;
        self.0.write_all(&[0; BLOCK as usize][..(size.wrapping_neg() % BLOCK) as usize])?;
        Ok(copied)
    }
}

fn record(key: &str, value: &[u8]) -> Vec<u8> {
    let rest = key.len() + value.len() + " =\n".len();
    // The length counts its own digits.
    let digits = |number: usize| number.to_string().len();
    let length = rest + digits(rest + digits(rest));
    [format!("{length} {key}=").as_bytes(), value, b"\n"].concat()
}
