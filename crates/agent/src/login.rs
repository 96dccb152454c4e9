//! Carries a command's `PATH` through a login shell.
//!
//! `/etc/profile` replaces `PATH` in most images, and then runs the scripts in `/etc/profile.d`.
//! So a command gets a copy of its `PATH`, and a script there puts that back.

use warren_files::failure::Result;

use crate::identity::write;

pub(crate) const PATH_COPY: &str = "WARREN_PATH";
/// Named to run first, so that the image's own scripts add to the `PATH` that was asked for.
const SCRIPT: &str = "/etc/profile.d/00-warren-path.sh";

pub(crate) fn keep_path() -> Result<()> {
    write(SCRIPT, include_str!("login/path.sh"))
}
