//! `RUN --mount`. Planning a mount yields its part of the cache key, and launches nothing. Its
//! files are gathered and staged in the guest only on a cache miss.

use std::collections::BTreeMap;

use serde::Serialize;
use warren_model::Result;
use warren_protocol::archive::{Kind, Member, split};
use warren_protocol::{self as protocol, MOUNT_STAGING, MountSource};

use super::mode::octal;
use super::payload::Payload;
use super::state::{Builder, State, key};
use super::{Event, Network, Sandbox};
use crate::context::{Content, Item};
use crate::streams::invalid;
use crate::words::expand_optional;
use crate::{ImportTarget, Mount, MountKind};

/// The limit on a mount's path, id or any other option.
const MAX_OPTION_BYTES: usize = 4096;

#[derive(Serialize)]
pub(super) struct Planned {
    /// Absent for a secret that is only a variable.
    target: Option<String>,
    read_only: bool,
    source: Source,
}

#[derive(Serialize)]
enum Source {
    Tmpfs {
        bytes: Option<u64>,
    },
    Files(Files),
    /// `seed` is the initial content of a new cache.
    Cache {
        id: String,
        seed: Files,
    },
    Secret {
        id: String,
        variable: Option<String>,
        required: bool,
        access: Access,
    },
    SshAgent,
}

#[derive(Serialize)]
enum Files {
    /// Files that are already on the host, with their digest.
    Ready(#[serde(skip)] Payload, String),
    InCheckpoint {
        checkpoint: String,
        path: String,
    },
    EmptyDirectory(Access),
}

#[derive(Clone, Copy, Serialize)]
struct Access {
    mode: u32,
    uid: u32,
    gid: u32,
}

impl Access {
    fn item(self, kind: Kind, text: String) -> Item {
        let member = Member { uid: self.uid, gid: self.gid, ..Member::new(kind, self.mode) };
        Item { name: Vec::new(), content: Content::Text(member, text) }
    }
}

impl Planned {
    pub(super) fn script(path: &str, text: &str) -> Self {
        let files = Files::Ready(Payload::of(Item::text(b"", text.into(), 0o755)), String::new());
        Self { target: Some(path.into()), read_only: true, source: Source::Files(files) }
    }
}

/// All that a step mounts, ready for its sandbox.
#[derive(Default)]
pub(super) struct Gathered {
    mounts: Vec<protocol::Mount>,
    payloads: Vec<Payload>,
    /// The cache mounts to save after the step, by their names in the guest's staging directory.
    pub writable_caches: Vec<String>,
}

impl Gathered {
    pub(super) fn is_empty(&self) -> bool {
        self.mounts.is_empty()
    }

    pub(super) async fn attach(self, sandbox: &mut dyn Sandbox) -> Result<()> {
        for payload in self.payloads {
            stage(sandbox, payload).await?;
        }
        sandbox.mount(self.mounts).await
    }

    fn add(&mut self, name: &str, mut payload: Payload) -> MountSource {
        payload.items.iter_mut().for_each(|item| item.name = name.into());
        self.payloads.push(payload);
        MountSource::Staged(name.into())
    }
}

pub(super) async fn stage(sandbox: &mut dyn Sandbox, payload: Payload) -> Result<()> {
    let placement = ImportTarget::Directory { path: MOUNT_STAGING.into(), owner: None };
    sandbox.unpack(&placement, payload.into_archive()).await
}

impl Builder<'_> {
    pub(super) async fn plan_mount(&mut self, state: &mut State, mount: &Mount) -> Result<Planned> {
        let variables = state.variables();
        let option = |word| match expand_optional(word, &variables)? {
            Some(text) if text.len() > MAX_OPTION_BYTES => {
                Err(invalid(format!("a mount's option is over {MAX_OPTION_BYTES} bytes")))
            }
            text => Ok(text.filter(|text| !text.is_empty())),
        };
        let number = |word| {
            let parse = |text: String| {
                text.parse()
                    .map_err(|_| invalid(format!("a mount's uid or gid is a number, not {text:?}")))
            };
            option(word)?.map_or(Ok(0), parse)
        };
        let access = |default| -> Result<Access> {
            let mode = option(&mount.mode)?.map_or(Ok(default), |text| octal(&text))?;
            Ok(Access { mode, uid: number(&mount.uid)?, gid: number(&mount.gid)? })
        };
        let mut target = option(&mount.target)?.map(|path| state.absolute(&path)).transpose()?;
        let (id, path) = (option(&mount.id)?, option(&mount.source)?.unwrap_or_default());
        let source = match (mount.kind, target.as_deref(), &mount.from) {
            (MountKind::Ssh, ..) if mount.required => {
                return Err(invalid(
                    "a sandbox is given no SSH agent; fetch over HTTPS with an `inject` rule, \
                     or COPY the files from the context",
                ));
            }
            (MountKind::Ssh, ..) => Source::SshAgent,
            (_, Some("/"), _) => return Err(invalid("a mount needs a target, which cannot be /")),
            (MountKind::Secret, path, _) => {
                let name =
                    path.map(|path| String::from_utf8_lossy(split(path.as_bytes()).1).into());
                let id = id.or(name).ok_or_else(|| invalid("a secret needs an id or a target"))?;
                let variable = option(&mount.env)?;
                if target.is_none() && variable.is_none() {
                    target = Some(state.absolute(&format!("/run/secrets/{id}"))?);
                }
                Source::Secret { id, variable, required: mount.required, access: access(0o400)? }
            }
            (_, None, _) => return Err(invalid("a mount's target is empty")),
            (MountKind::Tmpfs, ..) => {
                Source::Tmpfs { bytes: option(&mount.size)?.as_deref().map(size).transpose()? }
            }
            (MountKind::Bind, _, Some(base)) => {
                let checkpoint = self.origin(state, base).await?;
                Source::Files(Files::InCheckpoint { checkpoint, path })
            }
            (MountKind::Bind, _, None) => {
                let items = vec![self.context(None).await?.named(&path, b"source")?];
                let (payload, digest) =
                    self.digest(Payload { items, ..Payload::default() }).await?;
                Source::Files(Files::Ready(payload, digest))
            }
            (MountKind::Cache, Some(target), from) => {
                let seed = match from {
                    Some(base) => {
                        Files::InCheckpoint { checkpoint: self.origin(state, base).await?, path }
                    }
                    None => Files::EmptyDirectory(access(0o755)?),
                };
                Source::Cache { id: id.unwrap_or_else(|| target.into()), seed }
            }
        };
        let by_default = matches!(mount.kind, MountKind::Bind | MountKind::Secret);
        Ok(Planned { target, read_only: mount.read_only.unwrap_or(by_default), source })
    }

    /// Adds the variables of secrets to `env`.
    pub(super) async fn gather_mounts(
        &mut self,
        state: &mut State,
        planned: Vec<Planned>,
        env: &mut BTreeMap<String, String>,
    ) -> Result<Gathered> {
        let (mut gathered, mut room) = (Gathered::default(), self.options.disk_bytes);
        for (index, Planned { target, read_only, source }) in planned.into_iter().enumerate() {
            let name = index.to_string();
            let source = match source {
                Source::Tmpfs { bytes } => MountSource::Tmpfs { bytes },
                Source::Files(files) => {
                    gathered.add(&name, self.read(state, files, &mut room).await?)
                }
                Source::Cache { id, seed } => {
                    let name = key(("cache mount", id, &seed))?;
                    if !read_only && !gathered.writable_caches.contains(&name) {
                        gathered.writable_caches.push(name.clone());
                    }
                    let payload = match self.cache_mount(state, &name).await? {
                        Some(payload) => payload,
                        None => self.read(state, seed, &mut room).await?,
                    };
                    gathered.add(&name, payload)
                }
                Source::Secret { id, variable, required, access } => {
                    let Some(text) = self.placeholder(&id, required)? else { continue };
                    env.extend(variable.map(|variable| (variable, text.clone())));
                    if target.is_none() {
                        continue;
                    }
                    let file = access.item(Kind::File { size: text.len() as u64 }, text);
                    gathered.add(&name, Payload::of(file))
                }
                Source::SshAgent => {
                    self.backend.report(Event::Warning("the step runs without an SSH agent"));
                    continue;
                }
            };
            let mount = target.map(|target| protocol::Mount { target, source, read_only });
            gathered.mounts.extend(mount);
        }
        Ok(gathered)
    }

    /// A step never gets a secret's value, so it cannot leave it in a checkpoint or in the log.
    fn placeholder(&self, id: &str, required: bool) -> Result<Option<String>> {
        let placeholder = self.options.placeholders.get(id).cloned();
        if placeholder.is_none() {
            let message = format!(
                "the build has no secret {id:?}; store it with `warren secret set`, and name it \
                 and its host with --secret NAME@HOST or an `inject` rule"
            );
            if required {
                return Err(invalid(message));
            }
            self.backend.report(Event::Warning(&message));
        }
        Ok(placeholder)
    }

    async fn read(&self, state: &mut State, files: Files, room: &mut u64) -> Result<Payload> {
        Ok(match files {
            Files::Ready(payload, _) => payload,
            Files::EmptyDirectory(access) => {
                Payload::of(access.item(Kind::Directory, String::new()))
            }
            Files::InCheckpoint { checkpoint, path } => {
                state.sandbox = None;
                let mut sandbox = self.backend.launch(&checkpoint, Network::None).await?;
                let path = format!("/{}", path.trim_start_matches('/'));
                let archive = self.export(&mut *sandbox, &path, room).await?;
                Payload::of(self.open(archive).await?.named(&path, b"")?)
            }
        })
    }
}

/// `512`, `64k`, `1.5GB` or `2MiB`. As in Docker, every unit is a power of 1,024.
fn size(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|&it| it == unit);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => {
            Ok((number * (1u64 << (10 * power)) as f64) as u64)
        }
        _ => Err(invalid(format!("{text:?} is not a size, such as 64m"))),
    }
}
