//! Turns a command's description into the program, environment and account that it runs with.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::process::{Gid, Uid};
use warren_files::failure::{Result, failure};
use warren_files::users::User;
use warren_protocol::CommandSpec;
use warren_protocol::FailureKind::Invalid;

use crate::process::Program;
use crate::{login, trust};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) fn prepare(spec: &CommandSpec, user: &User) -> Result<Program> {
    let name = spec.argv.first().ok_or_else(|| failure(Invalid, "the command is empty"))?;
    if let Some(key) = spec.env.keys().find(|key| key.is_empty() || key.contains('=')) {
        return Err(failure(Invalid, format_args!("{key:?} cannot name an environment variable")));
    }
    let home = user.home.to_string_lossy();
    // Where pip puts the scripts that it installs for a user.
    let path = format!("{}:{PATH}", user.home.join(".local/bin").display());
    let mut env = BTreeMap::from([
        ("PATH", path.as_str()),
        ("HOME", &home),
        ("USER", &user.name),
        ("LOGNAME", &user.name),
        ("SHELL", &user.shell),
        ("LANG", "C.UTF-8"),
    ]);
    env.extend(trust::VARIABLES);
    env.extend(spec.terminal.map(|_| ("TERM", "xterm-256color")));
    env.extend(spec.env.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    env.extend(spec.env.get("PATH").map(|path| (login::PATH_COPY, path.as_str())));

    let paths = if name.is_empty() || name.contains('/') {
        vec![PathBuf::from(name)]
    } else {
        env["PATH"].split(':').map(|directory| Path::new(directory).join(name)).collect()
    };
    let path_bytes = |path: PathBuf| c_string(path.into_os_string().into_vec());
    Ok(Program {
        paths: paths.into_iter().map(path_bytes).collect::<Result<_>>()?,
        argv: spec.argv.iter().map(|word| c_string(word.as_str())).collect::<Result<_>>()?,
        env: env.iter().map(|(k, v)| c_string(format!("{k}={v}"))).collect::<Result<_>>()?,
        cwd: path_bytes(working_directory(spec, user)?)?,
        uid: Uid::from_raw(user.uid),
        gid: Gid::from_raw(user.gid),
        groups: user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect(),
        is_rehearsal: false,
        filter: None,
    })
}

fn working_directory(spec: &CommandSpec, user: &User) -> Result<PathBuf> {
    let Some(cwd) = &spec.cwd else {
        // Accounts such as `nobody` have a home that does not exist.
        return Ok(if user.home.is_dir() { user.home.clone() } else { "/".into() });
    };
    let cwd = user.resolve(cwd)?;
    if !cwd.is_dir() {
        return Err(failure(Invalid, format_args!("there is no directory {}", cwd.display())));
    }
    Ok(cwd)
}

fn c_string(bytes: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(bytes).map_err(|_| failure(Invalid, "an argument or variable holds a NUL byte"))
}
