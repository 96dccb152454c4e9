//! Translates E2B's description of a build into ours. No I/O.

use std::collections::BTreeMap;

use serde::Deserialize;
use warren_control::{E2B_BASE, INTERPRETER};
use warren_model::Policy;
use warren_recipe::{
    Action, Base, BuildTemplate, Command, CopyFiles, Credentials, Reference, Source, Stage, Start,
    Step, literal,
};

use super::templates::native_name;
use super::unsupported;
use crate::base::problem::{Result, invalid};

const USER: &str = "user";
const READY_TIMEOUT_S: u32 = 600;
/// E2B gives every image these programs, and its checks of readiness use two of them.
const ADD_PROGRAMS: &str = r#"
for program in bash curl git ss sudo; do command -v $program >/dev/null || lacking=1; done
packages="bash ca-certificates curl git iproute2 sudo"
if [ -z "$lacking" ]; then :
elif command -v apt-get >/dev/null; then
    apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $packages
elif command -v apk >/dev/null; then apk add --no-cache $packages
else false
fi || echo "could not install $packages, which E2B gives every image" >&2
[ -x /bin/bash ] || { echo "the image needs /bin/bash" >&2; exit 1; }"#;
/// Makes the account `$0` unless it exists, as E2B does for `user` and at each `set_user`.
const ADD_USER: &str = r#"
id -- "$0" >/dev/null 2>&1 && [ "$0" != user ] && exit
id -- "$0" >/dev/null 2>&1 || useradd -m -s /bin/bash -- "$0" || adduser -D -s /bin/bash -- "$0" || exit
mkdir -p /etc/sudoers.d && echo "$0 ALL=(ALL:ALL) NOPASSWD: ALL" >>/etc/sudoers.d/user"#;

fn as_root(script: &str, argument: &str) -> Action {
    let command = ["/bin/sh", "-c", script, argument].map(String::from);
    Action::run(Command::Exec(command.into()), Some("0".into()))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Plan {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    force: bool,
    steps: Vec<Instruction>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Registry {
    r#type: String,
    username: String,
    password: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Instruction {
    r#type: String,
    args: Vec<String>,
    files_hash: Option<String>,
    force: bool,
}

impl Plan {
    /// Fills in all but the name and the size. As at E2B, steps may reach the internet.
    pub(super) fn into_request(self) -> Result<BuildTemplate> {
        let from = match (self.from_template, self.from_image.as_deref()) {
            (Some(template), _) => Base::Template(native_name(&template).into()),
            (None, image) => match image.map(|image| image.trim_end_matches(":latest")) {
                None | Some("e2bdev/base") => Base::Template(E2B_BASE.into()),
                Some("e2bdev/code-interpreter") => Base::Template(INTERPRETER.into()),
                Some("e2bdev/desktop") => Base::Template("desktop".into()),
                Some(image) => Base::Image(image.into()),
            },
        };
        let mut setting_up = vec![Action::Shell(vec!["/bin/bash".into(), "-c".into()])];
        let mut credentials = BTreeMap::new();
        if let Base::Image(image) = &from {
            setting_up.extend([
                as_root(ADD_PROGRAMS, "sh"),
                as_root(ADD_USER, USER),
                Action::User(USER.into()),
                Action::Workdir("/home/user".into()),
            ]);
            if let Some(Registry { r#type, username, password }) = self.from_image_registry {
                if r#type != "registry" {
                    return Err(unsupported(format!(
                        "logins of the type {type:?}; give a user name and a password"
                    )));
                }
                credentials.insert(
                    image.parse::<Reference>()?.registry,
                    Credentials { username, password },
                );
            }
        }
        let step = |action, force| Step { line: None, action, force };
        let mut steps = Vec::from_iter(setting_up.into_iter().map(|action| step(action, false)));
        let mut user = USER.to_owned();
        for instruction in &self.steps {
            // A number, or a user with a group, needs no account.
            if let ("USER", [name]) = (&instruction.r#type[..], &instruction.args[..])
                && ![USER, "root"].contains(&&**name)
                && !name.contains(':')
                && name.parse::<u32>().is_err()
            {
                steps.push(step(as_root(ADD_USER, name), instruction.force));
            }
            steps.push(step(instruction.action(&mut user)?, instruction.force));
        }
        let starts = self.start_cmd.is_some() || self.ready_cmd.is_some();
        let start = Start {
            command: Some(Command::Shell(self.start_cmd.unwrap_or("true".into()))),
            ready: self.ready_cmd.map(Command::Shell),
            ready_timeout_s: Some(READY_TIMEOUT_S),
        };
        Ok(BuildTemplate {
            stages: Some(vec![Stage { steps, ..Stage::only(from) }]),
            start: starts.then_some(start),
            network: Some(Policy { allow: vec!["*".into()], ..Policy::default() }),
            credentials: Some(credentials),
            force: Some(self.force),
            ..BuildTemplate::default()
        })
    }
}

impl Instruction {
    /// `user` is the build's current user, who owns what is copied.
    fn action(&self, user: &mut String) -> Result<Action> {
        let optional = |index: usize| self.args.get(index).filter(|word| !word.is_empty());
        Ok(match (&self.r#type[..], &self.args[..]) {
            ("RUN", [command, ..]) => {
                Action::run(Command::Shell(command.clone()), optional(1).cloned())
            }
            ("COPY", [source, destination, ..]) => Action::Copy(CopyFiles {
                sources: vec![Source::Path(literal(source))],
                destination: literal(destination),
                context: self.files_hash.clone(),
                owner: Some(literal(optional(2).unwrap_or(user))),
                mode: optional(3).map(|mode| literal(mode)),
                ..CopyFiles::default()
            }),
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                // Variables in a value are expanded, and nothing else is special.
                let quoted = |value: &str| {
                    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\""))
                };
                Action::Env(
                    pairs.chunks(2).map(|pair| (literal(&pair[0]), quoted(&pair[1]))).collect(),
                )
            }
            ("WORKDIR", [path]) => Action::Workdir(literal(path)),
            ("USER", [name]) => {
                user.clone_from(name);
                Action::User(literal(name))
            }
            (kind, _) => {
                return Err(invalid(format!(
                    "a step of the type {kind:?} is not supported with those arguments"
                )));
            }
        })
    }
}
