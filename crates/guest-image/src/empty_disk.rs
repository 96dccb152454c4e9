//! The empty disk that images are unpacked onto. It boots, since the agent is in the initramfs.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

/// The smallest disk that a sandbox can have. The agent grows it.
const DISK_BYTES: u64 = 1 << 30;
/// The same ext4 features as the base template's, in `debian/mke2fs.conf`.
const FEATURES: &str = "none,sparse_super,large_file,filetype,dir_index,ext_attr,meta_bg,\
    has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,extra_isize";

/// An empty, sparse ext4 image, in a nameless file in `scratch`. It blocks.
pub fn format_empty_disk(scratch: &Path) -> io::Result<File> {
    let image = tempfile::tempfile_in(scratch)?;
    image.set_len(DISK_BYTES)?;
    let output = Command::new(warren_programs::require("mke2fs")?)
        .args(["-q", "-O", FEATURES, "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"])
        .args(["-J", "size=64", "-E", "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0"])
        .arg("/proc/self/fd/0")
        .stdin(image.try_clone()?)
        .output()?;
    if output.status.success() {
        return Ok(image);
    }
    Err(io::Error::other(format!("mke2fs failed: {}", String::from_utf8_lossy(&output.stderr))))
}
