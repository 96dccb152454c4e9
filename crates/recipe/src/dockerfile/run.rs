//! `RUN` and its flags.

use warren_model::Result;

use super::Scope;
use super::flags::{Flags, boolean, unquote};
use crate::streams::invalid;
use crate::{Action, Command, Mount, MountKind};

pub(super) fn parse(command: Command, flags: &Flags<'_>, scope: &Scope) -> Result<Action> {
    // These flags change little: a step has a whole VM, and its only network is the gateway's.
    choice(flags, "security", &["sandbox", "insecure"])?;
    let offline = choice(flags, "network", &["default", "none", "host"])? == "none";
    for device in flags.all("device")? {
        // Like Docker, ignore a missing device unless it is required.
        for (key, value) in options(&unquote(device)) {
            if key == "required" && boolean(&key, value)? {
                return Err(invalid(
                    "a sandbox has none of the host's devices; leave out `required`, or build \
                     with Docker and start FROM that image",
                ));
            }
        }
    }
    let mounts = flags.all("mount")?.into_iter().map(|text| mount(&unquote(text), scope));
    Ok(Action::Run { command, user: None, mounts: mounts.collect::<Result<_>>()?, offline })
}

/// The first choice is the default.
fn choice(flags: &Flags<'_>, name: &str, choices: &[&str]) -> Result<String> {
    let value = flags.plain(name)?.unwrap_or_else(|| choices[0].into());
    if !choices.contains(&&value[..]) {
        return Err(invalid(format!("--{name} is one of {}, not {value:?}", choices.join(", "))));
    }
    Ok(value)
}

/// Parses `key=value,key,"key=a,b"`.
fn options(text: &str) -> impl Iterator<Item = (String, Option<&str>)> {
    let mut is_quoted = false;
    let fields = text.split(move |character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    });
    fields.filter(|field| !field.is_empty()).map(|field| {
        let field = field.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(field);
        let (key, value) = field.split_once('=').map_or((field, None), |(k, v)| (k, Some(v)));
        (key.to_ascii_lowercase(), value)
    })
}

fn mount(text: &str, scope: &Scope) -> Result<Mount> {
    use MountKind::*;
    let name = options(text).filter(|(key, _)| key == "type").last().and_then(|it| it.1);
    let name = name.unwrap_or("bind").to_ascii_lowercase();
    let kind = match &name[..] {
        "bind" => Bind,
        "cache" => Cache,
        "tmpfs" => Tmpfs,
        "secret" => Secret,
        "ssh" => Ssh,
        _ => {
            return Err(invalid(format!(
                "a mount's type is bind, cache, tmpfs, secret or ssh, not {name:?}"
            )));
        }
    };
    let mut mount = Mount { kind, ..Mount::default() };
    for (key, value) in options(text) {
        let word = || match value {
            Some(word) => Ok(Some(word.to_owned())),
            None => Err(invalid(format!("a mount's {key} takes a value, after a ="))),
        };
        match (&key[..], kind) {
            // `sharing` is ignored: each build works on its own copy of a cache.
            ("type", _) | ("sharing", Cache) => drop(word()?),
            ("target" | "dst" | "destination", _) => mount.target = word()?,
            ("ro" | "readonly", _) => mount.read_only = Some(boolean(&key, value)?),
            ("rw" | "readwrite", _) => mount.read_only = Some(!boolean(&key, value)?),
            ("id", _) | ("source" | "src", Secret) => mount.id = word()?,
            ("source" | "src", _) => mount.source = word()?,
            ("from", Bind | Cache) => {
                mount.from = word()?.map(|it| scope.origin(&it)).transpose()?
            }
            ("required", Secret | Ssh) => mount.required = boolean(&key, value)?,
            ("env", Secret) => mount.env = word()?,
            ("size", Tmpfs) => mount.size = word()?,
            ("mode", Cache | Secret | Ssh) => mount.mode = word()?,
            ("uid", Cache | Secret | Ssh) => mount.uid = word()?,
            ("gid", Cache | Secret | Ssh) => mount.gid = word()?,
            _ => return Err(invalid(format!("a mount of the type {name} has no option {key:?}"))),
        }
    }
    if matches!(kind, Bind | Cache | Tmpfs) {
        mount.target.get_or_insert_with(|| ".".into());
    }
    Ok(mount)
}
