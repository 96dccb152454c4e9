//! Logins for registries, and where Docker keeps the user's.

use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use docker_credential::CredentialRetrievalError::{HelperFailure, NoCredentialConfigured};
use docker_credential::{DockerCredential, get_credential_from_reader};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warren_model::Result;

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

/// The user's login for `registry`, from `$DOCKER_CONFIG` or `~/.docker`. It blocks, and may run a
/// credential helper, so it is for the command line and never the server.
pub fn docker_credentials(registry: &str) -> Result<Option<Credentials>> {
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".docker")));
    folder.map_or(Ok(None), |folder| read(&folder.join("config.json"), &canonical(registry)))
}

fn read(file: &Path, registry: &str) -> Result<Option<Credentials>> {
    let config = match File::open(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        config => BufReader::new(config.map_err(about(file.display()))?),
    };
    // The key under which `docker login` stores it.
    let key =
        if registry == DEFAULT_REGISTRY { &format!("https://{registry}/v1/") } else { registry };
    let (username, password) = match get_credential_from_reader(config, key) {
        Ok(DockerCredential::UsernamePassword(username, password)) => (username, password),
        Ok(DockerCredential::IdentityToken(token)) => (TOKEN_USER.into(), token),
        Err(NoCredentialConfigured) => return Ok(None),
        // Credential helpers report a missing login only by this text.
        Err(HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
            return Ok(None);
        }
        Err(error) => {
            let file = file.display();
            return Err(invalid(format!("cannot get the login for {registry} by {file}: {error}")));
        }
    };
    Ok((!password.is_empty()).then_some(Credentials { username, password }))
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;

    #[test]
    fn a_login_is_found_where_docker_puts_it_and_a_helper_comes_first() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let auth = |login| serde_json::json!({"auth": BASE64_STANDARD.encode(login)});
        let config = serde_json::json!({
            "auths": {
                format!("https://{DEFAULT_REGISTRY}/v1/"): auth("own:login"),
                format!("https://{DEFAULT_REGISTRY}/v1/access-token"): auth("other:token"),
                "https://example.com/v1/": auth("ada:a:b"),
                "token.example.com": {"identitytoken": "t"},
                "helped.example.com": auth("stale:login"),
            },
            "credHelpers": {"helped.example.com": "absent"},
        });
        std::fs::write(&file, config.to_string()).unwrap();
        let login =
            |registry| read(file.path(), registry).unwrap().map(|it| [it.username, it.password]);
        assert_eq!(login(DEFAULT_REGISTRY).unwrap(), ["own", "login"]);
        assert_eq!(login("example.com").unwrap(), ["ada", "a:b"]);
        assert_eq!(login("token.example.com").unwrap(), [TOKEN_USER, "t"]);
        assert_eq!(login("other.example.com"), None);
        let error = read(file.path(), "helped.example.com").unwrap_err();
        assert!(error.detail.contains("credential helper"), "{error}");
    }
}
