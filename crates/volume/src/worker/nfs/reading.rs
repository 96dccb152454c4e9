//! The procedures that change nothing.

use std::io::Result;
use std::os::unix::fs::{FileExt, MetadataExt};

use nfs3_types::nfs3::Nfs3Option::{None as Absent, Some as Given};
use nfs3_types::nfs3::*;
use nfs3_types::xdr_codec::{BoundedList, Pack};
use rustix::fs::{Dir, DirEntry, OFlags};
use warren_files::volume::NAME_BYTES;

use super::export::{Node, Server, plain};

/// The most data in one call or reply.
pub(super) const DATA_BYTES: u32 = 1 << 20;
/// What a listing's reply takes besides its entries.
const LISTING_HEAD_BYTES: u32 = 128;

impl Server {
    pub(super) fn getattr(&self, call: GETATTR3args) -> Result<GETATTR3resok> {
        Ok(GETATTR3resok { obj_attributes: self.find(&call.object)?.attributes() })
    }

    pub(super) fn lookup(&self, call: LOOKUP3args<'_>) -> Result<LOOKUP3resok> {
        let folder = self.find(&call.what.dir)?;
        let file = folder.child(plain(&call.what.name)?)?;
        Ok(LOOKUP3resok {
            object: file.handle.encode(),
            obj_attributes: Given(file.attributes()),
            dir_attributes: Given(folder.attributes()),
        })
    }

    /// Every user in the guest may do all that the mount allows. A write to a read-only volume is
    /// refused when it comes, which gives the clearer error.
    pub(super) fn access(&self, call: ACCESS3args) -> Result<ACCESS3resok> {
        let file = self.find(&call.object)?;
        let denied = if file.metadata.mode() & 0o111 == 0 { ACCESS3_EXECUTE } else { 0 };
        Ok(ACCESS3resok { obj_attributes: Given(file.attributes()), access: call.access & !denied })
    }

    pub(super) fn readlink(&self, call: READLINK3args) -> Result<READLINK3resok<'static>> {
        let link = self.find(&call.symlink)?;
        let data = rustix::fs::readlinkat(&link.file, "", Vec::new())?.into_bytes().into();
        Ok(READLINK3resok { symlink_attributes: Given(link.attributes()), data })
    }

    pub(super) fn read(&self, call: READ3args) -> Result<READ3resok<'static>> {
        let file = self.open(&call.file, OFlags::RDONLY)?.regular()?;
        let left = file.metadata.len().saturating_sub(call.offset);
        let mut data = vec![0; left.min(call.count.min(DATA_BYTES).into()) as usize];
        let count = file.file.read_at(&mut data, call.offset)?;
        data.truncate(count);
        Ok(READ3resok {
            file_attributes: Given(file.attributes()),
            count: count as u32,
            eof: count as u64 == left || (count == 0 && call.count > 0),
            data: data.into(),
        })
    }

    pub(super) fn readdir(&self, call: READDIR3args) -> Result<READDIR3resok<'static>> {
        let folder = self.open(&call.dir, OFlags::DIRECTORY)?;
        let (entries, eof) = list(&folder, call.cookie, call.count, |entry, name, cookie| {
            entry3 { fileid: entry.ino(), name, cookie }
        })?;
        Ok(READDIR3resok {
            dir_attributes: Given(folder.attributes()),
            cookieverf: cookieverf3::default(),
            reply: dirlist3 { entries: entries.into_inner(), eof },
        })
    }

    pub(super) fn readdirplus(&self, call: READDIRPLUS3args) -> Result<READDIRPLUS3resok<'static>> {
        let folder = self.open(&call.dir, OFlags::DIRECTORY)?;
        let (entries, eof) = list(&folder, call.cookie, call.maxcount, |entry, name, cookie| {
            let file = plain(&name).and_then(|name| folder.child(name)).ok();
            entryplus3 {
                fileid: file.as_ref().map_or(entry.ino(), |file| file.metadata.ino()),
                name_attributes: file.as_ref().map_or(Absent, |file| Given(file.attributes())),
                name_handle: file.map_or(Absent, |file| Given(file.handle.encode())),
                name,
                cookie,
            }
        })?;
        Ok(READDIRPLUS3resok {
            dir_attributes: Given(folder.attributes()),
            cookieverf: cookieverf3::default(),
            reply: dirlistplus3 { entries: entries.into_inner(), eof },
        })
    }

    pub(super) fn fsstat(&self, call: FSSTAT3args) -> Result<FSSTAT3resok> {
        let root = self.find(&call.fsroot)?;
        let (size, free) =
            (root.export.space.size, root.export.space.free_bytes(&root.export.root)?);
        Ok(FSSTAT3resok {
            obj_attributes: Given(root.attributes()),
            tbytes: size,
            fbytes: free,
            abytes: free,
            tfiles: size / NAME_BYTES,
            ffiles: free / NAME_BYTES,
            afiles: free / NAME_BYTES,
            invarsec: 0,
        })
    }

    pub(super) fn fsinfo(&self, call: FSINFO3args) -> Result<FSINFO3resok> {
        Ok(FSINFO3resok {
            obj_attributes: Given(self.find(&call.fsroot)?.attributes()),
            rtmax: DATA_BYTES,
            rtpref: DATA_BYTES,
            rtmult: 4096,
            wtmax: DATA_BYTES,
            wtpref: DATA_BYTES,
            wtmult: 4096,
            dtpref: 64 << 10,
            maxfilesize: i64::MAX as u64,
            time_delta: nfstime3 { seconds: 0, nseconds: 1 },
            properties: FSF3_LINK | FSF3_SYMLINK | FSF3_HOMOGENEOUS | FSF3_CANSETTIME,
        })
    }

    pub(super) fn pathconf(&self, call: PATHCONF3args) -> Result<PATHCONF3resok> {
        Ok(PATHCONF3resok {
            obj_attributes: Given(self.find(&call.object)?.attributes()),
            linkmax: 32_000,
            name_max: 255,
            no_trunc: true,
            chown_restricted: true,
            case_insensitive: false,
            case_preserving: true,
        })
    }
}

/// The entries after `cookie` that fit in `bytes`, and whether they are the last. A cookie is the
/// host file system's own offset, which stays good while entries come and go.
fn list<Entry: Pack>(
    folder: &Node<'_>,
    cookie: u64,
    bytes: u32,
    describe: impl Fn(&DirEntry, filename3<'static>, u64) -> Entry,
) -> Result<(BoundedList<Entry>, bool)> {
    let mut entries =
        BoundedList::new(bytes.min(DATA_BYTES).saturating_sub(LISTING_HEAD_BYTES) as usize);
    let mut reader = Dir::read_from(&folder.file)?;
    reader.seek(cookie.cast_signed())?;
    for entry in reader {
        let entry = entry?;
        let name = entry.file_name().to_bytes().to_vec();
        if entries.try_push(describe(&entry, name.into(), entry.offset().cast_unsigned())).is_err()
        {
            return Ok((entries, false));
        }
    }
    Ok((entries, true))
}
