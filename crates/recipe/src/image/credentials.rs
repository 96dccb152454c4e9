//! Logins for registries, and where Docker keeps the user's.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warren_model::Result;

use super::manifest::parse;
use super::reference::{DEFAULT_REGISTRY, canonical};
use crate::streams::{about, invalid};

/// Docker's mark for a password that is an OAuth refresh token.
pub(super) const TOKEN_USER: &str = "<token>";

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = RegistryCredentials)]
pub struct Credentials {
    /// `<token>` if the password is an identity token.
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Credentials")
            .field("username", &self.username)
            .finish_non_exhaustive()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    identitytoken: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
}

/// The user's login for `registry`, from `$DOCKER_CONFIG` or `~/.docker`. It blocks, and may run a
/// credential helper, so it is for the command line and never the server.
pub fn docker_credentials(registry: &str) -> Result<Option<Credentials>> {
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".docker")));
    folder.map_or(Ok(None), |folder| read(&folder.join("config.json"), &canonical(registry)))
}

fn read(file: &Path, registry: &str) -> Result<Option<Credentials>> {
    let config: DockerConfig = match fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        json => parse(&file.to_string_lossy(), &json.map_err(about(file.display()))?)?,
    };
    let login = match pick(config.cred_helpers, registry).unwrap_or(config.creds_store).as_str() {
        "" => pick(config.auths, registry),
        helper => ask(helper, registry)?,
    };
    let Some(login) = login else { return Ok(None) };
    let (username, password) = if !login.identitytoken.is_empty() {
        (TOKEN_USER.into(), login.identitytoken)
    } else if login.auth.is_empty() {
        (login.username, login.password)
    } else {
        let pair =
            BASE64_STANDARD.decode(login.auth).ok().and_then(|it| String::from_utf8(it).ok());
        let pair = pair.as_ref().and_then(|pair| pair.split_once(':'));
        pair.map(|(username, password)| (username.into(), password.into())).ok_or_else(|| {
            invalid(format!("the login for {registry} in {} is damaged", file.display()))
        })?
    };
    Ok((!password.is_empty()).then_some(Credentials { username, password }))
}

/// The key under which `docker login` stores a registry's login.
fn docker_key(registry: &str) -> String {
    if registry == DEFAULT_REGISTRY { format!("https://{registry}/v1/") } else { registry.into() }
}

/// Docker's own key wins over other spellings. Beside it, a login through the browser stores two
/// tokens, which are no logins for the registry.
fn pick<T>(mut entries: BTreeMap<String, T>, registry: &str) -> Option<T> {
    let is_token = |key: &str| key.ends_with("/access-token") || key.ends_with("/refresh-token");
    entries.remove(&docker_key(registry)).or_else(|| {
        let mut entries = entries.into_iter();
        entries.find(|(key, _)| canonical(key) == registry && !is_token(key)).map(|it| it.1)
    })
}

fn ask(helper: &str, registry: &str) -> Result<Option<Login>> {
    let program = format!("docker-credential-{helper}");
    let key = docker_key(registry);
    let run = || {
        let mut child = Command::new(&program)
            .arg("get")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        // A helper that exits without reading says why in its output.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(key.as_bytes()));
        child.wait_with_output()
    };
    let output = run().map_err(about(format!("{program}, which your Docker config names")))?;
    if output.status.success() {
        return parse(&format!("the answer of {program}"), &output.stdout).map(Some);
    }
    match String::from_utf8_lossy(&output.stdout).trim() {
        message if message.contains("credentials not found") => Ok(None),
        message => Err(invalid(format!("{program} failed: {message}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn among_several_keys_for_a_registry_the_one_that_docker_writes_wins() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let picked = |registry, keys: &[&str]| {
            let login = |key| (key, serde_json::json!({"username": key, "password": "p"}));
            let auths = BTreeMap::from_iter(keys.iter().map(login));
            fs::write(&file, serde_json::json!({"auths": auths}).to_string()).unwrap();
            read(file.path(), registry).unwrap().map(|login| login.username)
        };
        let own = format!("https://{DEFAULT_REGISTRY}/v1/");
        let [access, refresh] = ["access", "refresh"].map(|kind| format!("{own}{kind}-token"));
        let short = DEFAULT_REGISTRY.trim_start_matches("index.");
        let keys = [&access, &refresh, DEFAULT_REGISTRY, short, &own];
        assert_eq!(picked(DEFAULT_REGISTRY, &keys), Some(own.clone()));
        assert_eq!(picked(DEFAULT_REGISTRY, &keys[..3]).unwrap(), DEFAULT_REGISTRY);
        assert_eq!(picked(DEFAULT_REGISTRY, &keys[..2]), None);
        let keys = ["https://r.example.com/v1/", "r.example.com"];
        assert_eq!(picked("r.example.com", &keys).unwrap(), "r.example.com");
    }

    #[test]
    fn a_login_is_found_under_any_spelling_of_its_registry_and_a_helper_comes_first() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let config = serde_json::json!({
            "auths": {
                "https://Example.com/v1/": {"auth": BASE64_STANDARD.encode("ada:a:b")},
                "token.example.com": {"identitytoken": "t"},
                "helped.example.com": {"auth": BASE64_STANDARD.encode("stale:login")},
            },
            "credHelpers": {"helped.example.com": "absent"},
        });
        fs::write(&file, config.to_string()).unwrap();
        let login =
            |registry| read(file.path(), registry).unwrap().map(|it| [it.username, it.password]);
        assert_eq!(login("example.com").unwrap(), ["ada", "a:b"]);
        assert_eq!(login("token.example.com").unwrap(), [TOKEN_USER, "t"]);
        assert_eq!(login("other.example.com"), None);
        let error = read(file.path(), "helped.example.com").unwrap_err();
        assert!(error.detail.starts_with("docker-credential-absent"));
    }
}
