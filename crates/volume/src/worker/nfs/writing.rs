//! The procedures that change a volume. All but an unstable write are on disk before their reply.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{ErrorKind, Result};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use nfs3_types::nfs3::Nfs3Option::Some as Given;
use nfs3_types::nfs3::*;
use rustix::fs::{self as sys, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;
use warren_files::volume::{NAME_BYTES, stored_mode};

use super::export::{Export, Node, Server, plain};
use crate::worker::tree;

/// Within what a path can hold, so that the API reaches the file too.
const PATH_BYTES: usize = 4000;

impl Server {
    /// A volume stores no owners, so a change of owner succeeds and does nothing.
    pub(super) fn setattr(&self, call: SETATTR3args) -> Result<SETATTR3resok> {
        let found = self.change(&call.object, OFlags::PATH)?;
        let (new, is_plain) =
            (&call.new_attributes, found.metadata.is_file() || found.metadata.is_dir());
        let time = |time: &nfstime3| Timespec {
            tv_sec: time.seconds.into(),
            tv_nsec: time.nseconds.into(),
        };
        let special = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
        let times = Timestamps {
            last_access: match &new.atime {
                set_atime::DONT_CHANGE => special(sys::UTIME_OMIT),
                set_atime::SET_TO_SERVER_TIME => special(sys::UTIME_NOW),
                set_atime::SET_TO_CLIENT_TIME(given) => time(given),
            },
            last_modification: match &new.mtime {
                set_mtime::DONT_CHANGE => special(sys::UTIME_OMIT),
                set_mtime::SET_TO_SERVER_TIME => special(sys::UTIME_NOW),
                set_mtime::SET_TO_CLIENT_TIME(given) => time(given),
            },
        };
        if !is_plain {
            // Its mode could be set only through a name, which might be a link's by then.
            let (folder, name) = found.place()?;
            sys::utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            return Ok(SETATTR3resok { obj_wcc: found.after_change()? });
        }
        let access = if new.size.is_some() { OFlags::WRONLY } else { OFlags::RDONLY };
        let file = self.open(&call.object, access)?;
        if let Given(size) = new.size {
            file.resize(size)?;
        }
        if let Given(mode) = new.mode {
            file.file.set_permissions(Permissions::from_mode(stored_mode(
                mode,
                file.metadata.is_dir(),
            )))?;
        }
        sys::futimens(&file.file, &times)?;
        Ok(SETATTR3resok { obj_wcc: file.commit()? })
    }

    pub(super) fn write(&self, call: WRITE3args<'_>) -> Result<WRITE3resok> {
        let file = self.change(&call.file, OFlags::WRONLY)?.regular()?;
        let end = call.offset.checked_add(call.data.len() as u64).ok_or(Errno::FBIG)?;
        let Export { space, root, .. } = file.export;
        space.extend(root, &file.file, (end, call.data.len() as u64), || {
            file.file.write_all_at(&call.data, call.offset)
        })?;
        let (file_wcc, committed) = match call.stable {
            stable_how::UNSTABLE => (file.after_change()?, stable_how::UNSTABLE),
            _ => (file.commit()?, stable_how::FILE_SYNC),
        };
        Ok(WRITE3resok {
            file_wcc,
            count: call.data.len() as u32,
            committed,
            verf: writeverf3(self.verifier),
        })
    }

    pub(super) fn commit(&self, call: COMMIT3args) -> Result<COMMIT3resok> {
        let file_wcc = self.open(&call.file, OFlags::RDONLY)?.commit()?;
        Ok(COMMIT3resok { file_wcc, verf: writeverf3(self.verifier) })
    }

    pub(super) fn create(&self, call: CREATE3args<'_>) -> Result<CREATE3resok> {
        let (folder, name) = self.room_for(&call.where_)?;
        let mode = match &call.how {
            createhow3::UNCHECKED(new) | createhow3::GUARDED(new) => mode_of(new, false),
            createhow3::EXCLUSIVE(_) => Mode::RUSR | Mode::WUSR,
        };
        let made =
            sys::openat(&folder.file, name, OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, mode);
        match (&call.how, made) {
            // The guest's mark, kept in the times until it sets them, lets it repeat the call.
            (createhow3::EXCLUSIVE(createverf3(mark)), made) => {
                let mark = u64::from_be_bytes(*mark);
                let [first, second] = [mark >> 32, mark].map(|half| i64::from(half as u32 >> 1));
                let is_marked = |file: Node<'_>| {
                    (file.metadata.atime(), file.metadata.mtime()) == (first, second)
                };
                if !(matches!(made, Err(Errno::EXIST)) && folder.child(name).is_ok_and(is_marked)) {
                    let [last_access, last_modification] =
                        [first, second].map(|tv_sec| Timespec { tv_sec, tv_nsec: 0 });
                    sys::futimens(made?, &Timestamps { last_access, last_modification })?;
                }
            }
            (createhow3::UNCHECKED(new), Err(Errno::EXIST)) => {
                let old = folder.child(name)?.regular().map_err(|_| Errno::EXIST)?;
                if let Given(size) = new.size {
                    let old = self.open(&old.handle.encode(), OFlags::WRONLY)?;
                    old.resize(size).and_then(|()| old.commit())?;
                }
            }
            (_, made) => drop(made?),
        }
        folder.made(name)
    }

    // The replies to the next three have the same fields as that to `create`.

    pub(super) fn mkdir(&self, call: MKDIR3args<'_>) -> Result<CREATE3resok> {
        let (folder, name) = self.room_for(&call.where_)?;
        sys::mkdirat(&folder.file, name, mode_of(&call.attributes, true))?;
        folder.made(name)
    }

    pub(super) fn symlink(&self, call: SYMLINK3args<'_>) -> Result<CREATE3resok> {
        let (folder, name) = self.room_for(&call.where_)?;
        sys::symlinkat(OsStr::from_bytes(call.symlink.symlink_data.as_ref()), &folder.file, name)?;
        folder.made(name)
    }

    pub(super) fn mknod(&self, call: MKNOD3args<'_>) -> Result<CREATE3resok> {
        let (kind, new) = match &call.what {
            mknoddata3::NF3FIFO(new) => (FileType::Fifo, new),
            mknoddata3::NF3SOCK(new) => (FileType::Socket, new),
            _ => return Err(Errno::PERM.into()),
        };
        let (folder, name) = self.room_for(&call.where_)?;
        sys::mknodat(&folder.file, name, kind, mode_of(new, false), 0)?;
        folder.made(name)
    }

    pub(super) fn link(&self, call: LINK3args<'_>) -> Result<LINK3resok> {
        let ((folder, name), file) = (self.room_for(&call.link)?, self.find(&call.file)?);
        let (old_folder, old_name) = file.place()?;
        sys::linkat(old_folder, old_name, &folder.file, name, AtFlags::empty())?;
        Ok(LINK3resok {
            file_attributes: file.after_change()?.after,
            linkdir_wcc: folder.made(name)?.dir_wcc,
        })
    }

    pub(super) fn rename(&self, call: RENAME3args<'_, '_>) -> Result<RENAME3resok> {
        let from = self.change(&call.from.dir, OFlags::DIRECTORY)?;
        let (to, name) = (self.open(&call.to.dir, OFlags::DIRECTORY)?, plain(&call.to.name)?);
        to.check_length(name)?;
        sys::renameat(&from.file, plain(&call.from.name)?, &to.file, name)?;
        // This remembers the new name. The file may be gone already.
        let _ = to.child(name);
        Ok(RENAME3resok { fromdir_wcc: from.removed()?, todir_wcc: to.commit()? })
    }

    pub(super) fn remove(&self, call: REMOVE3args<'_>) -> Result<wcc_data> {
        self.unlink(&call.object, AtFlags::empty())
    }

    pub(super) fn rmdir(&self, call: RMDIR3args<'_>) -> Result<wcc_data> {
        self.unlink(&call.object, AtFlags::REMOVEDIR)
    }

    fn unlink(&self, place: &diropargs3<'_>, flags: AtFlags) -> Result<wcc_data> {
        let folder = self.change(&place.dir, OFlags::DIRECTORY)?;
        sys::unlinkat(&folder.file, plain(&place.name)?, flags)?;
        folder.removed()
    }

    fn room_for<'a>(&self, place: &'a diropargs3<'_>) -> Result<(Node<'_>, &'a OsStr)> {
        let (folder, name) = (self.change(&place.dir, OFlags::DIRECTORY)?, plain(&place.name)?);
        folder.check_length(name)?;
        folder.export.space.take(&folder.export.root, NAME_BYTES)?;
        Ok((folder, name))
    }
}

fn mode_of(new: &sattr3, is_directory: bool) -> Mode {
    let asked = if let Given(mode) = new.mode { mode } else { 0 };
    Mode::from_raw_mode(stored_mode(asked, is_directory))
}

impl Node<'_> {
    /// Its folder, and its name there.
    fn place(&self) -> Result<(std::fs::File, &OsStr)> {
        let (folder, name) =
            self.path.parent().zip(self.path.file_name()).ok_or(ErrorKind::IsADirectory)?;
        Ok((tree::open(&self.export.root, folder, OFlags::PATH)?, name))
    }

    fn check_length(&self, name: &OsStr) -> Result<()> {
        let fits = self.path.as_os_str().len() + name.len() < PATH_BYTES;
        fits.then_some(()).ok_or(Errno::NAMETOOLONG.into())
    }

    fn resize(&self, size: u64) -> Result<()> {
        let Export { space, root, .. } = self.export;
        space.extend(root, &self.file, (size, 0), || self.file.set_len(size))?;
        space.note_removal(root)
    }

    fn commit(&self) -> Result<wcc_data> {
        self.file.sync_all()?;
        self.after_change()
    }

    fn removed(&self) -> Result<wcc_data> {
        self.export.space.note_removal(&self.export.root)?;
        self.commit()
    }

    fn made(&self, name: &OsStr) -> Result<CREATE3resok> {
        let file = self.child(name)?;
        Ok(CREATE3resok {
            obj: Given(file.handle.encode()),
            obj_attributes: Given(file.attributes()),
            dir_wcc: self.commit()?,
        })
    }
}
