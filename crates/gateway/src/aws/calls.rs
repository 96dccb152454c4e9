//! The calls that answer with credentials, which would put a real key into the guest. A test checks
//! these lists against every operation in botocore's descriptions of the services.

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, Method};

use crate::path::Path;

/// All that STS offers besides credentials.
const HARMLESS_IN_STS: [&str; 3] =
    ["decodeauthorizationmessage", "getaccesskeyinfo", "getcalleridentity"];
/// The names of refused actions in any service, each as its start and its end.
const ACTIONS: [(&str, &str); 17] = [
    ("assume", ""),
    ("create", "accesskey"),
    ("create", "credential"),
    ("createloginprofile", ""),
    ("get", "accesskeys"),
    ("get", "accesstoken"),
    ("get", "authorizationtoken"),
    ("get", "credentials"),
    ("getclustercredentials", ""),
    ("getcredentialsfor", ""),
    ("getfederationtoken", ""),
    ("getopenidtoken", ""),
    ("getsessiontoken", ""),
    ("request", "credentials"),
    ("reset", "credential"),
    ("updateloginprofile", ""),
    ("upload", "publickey"),
];
/// A service, and a text in the name of a refused action or in its path.
const BY_SERVICE: [(&str, &str); 22] = [
    ("account-access", "credentials"),
    ("awsssoportal", "credentials"),
    ("cloudwatch", "getspacecredentials"),
    ("cloudwatch", "getspacedataaccess"),
    ("codeartifact", "authorization-token"),
    ("codepipeline", "jobdetails"),
    ("codepipeline", "pollforjobs"),
    ("datazone", "connections/"),
    ("datazone", "credentials"),
    ("deadline", "-roles"),
    ("eks-auth", "assume-role"),
    ("emr-containers", "credentials"),
    ("finspace-api", "credentials"),
    ("gamelift", "access"),
    ("gamelift", "createbuild"),
    ("iot", "keys-and-certificate"),
    ("lakeformation", "assume"),
    ("lakeformation", "credentials"),
    ("lightsail", "accessdetails"),
    ("signin", "token"),
    ("ssm", "createactivation"),
    ("sso-oauth", "token"),
];
/// Paths that are signed as S3's: S3 Access Grants, and MinIO's administration.
const S3_PATHS: [&str; 2] = ["/v20180820/accessgrantsinstance/dataaccess", "/minio/admin"];

pub(super) fn is_form(headers: &HeaderMap) -> bool {
    let mut types =
        headers.get_all(CONTENT_TYPE).iter().map(|it| it.as_bytes().to_ascii_lowercase());
    types.any(|kind| kind.starts_with(b"application/x-www-form-urlencoded"))
}

/// Only S3's bodies are streamed. Some of its imitators take STS's calls as a POST to the root.
pub(crate) fn must_read_body(head: &Parts, is_s3: bool) -> bool {
    let is_root = || Path::new(head.uri.path()).segments().map_or(true, <[_]>::is_empty);
    !is_s3 || (head.method == Method::POST && is_root())
}

/// The error says why the call is refused. `body` is empty if it is streamed.
pub(crate) fn check_call(
    head: &Parts,
    body: &[u8],
    service: &str,
    is_s3: bool,
) -> Result<(), String> {
    let (path, query) =
        (Path::new(head.uri.path()), head.uri.query().unwrap_or_default().as_bytes());
    let needs_action = matches!(service, "iam" | "redshift" | "sts");
    let is_form = needs_action || is_s3 || is_form(&head.headers);
    if (needs_action || is_s3) && !body.is_empty() && head.headers.contains_key(CONTENT_ENCODING) {
        return Err("a compressed call cannot be checked".into());
    }
    let mut actions = Vec::new();
    for (name, value) in fields(query).chain(fields(if is_form { body } else { b"" })) {
        match &*name {
            "action" | "operation" => actions.push(value),
            "session" if is_s3 => return Err(returns_credentials("CreateSession")),
            _ => {}
        }
    }
    if needs_action && actions.is_empty() {
        return Err("the call names no action".into());
    }
    // The JSON protocols name the action in a header, and the CBOR protocol in the path.
    for target in head.headers.get_all("x-amz-target") {
        let target = String::from_utf8_lossy(target.as_bytes());
        let names =
            target.split(',').map(|it| it.split_once('.').map_or(it, |(_service, name)| name));
        actions.extend(names.flat_map(|it| it.split('.')).map(|name| name.trim().to_owned()));
    }
    if let (false, Ok([.., operation, name])) = (is_s3, path.segments())
        && operation == "operation"
    {
        actions.push(name.clone());
    }

    let mut texts = BY_SERVICE.iter().filter(|(own, _)| *own == service).map(|(_, text)| *text);
    for action in actions {
        let name = action.to_lowercase();
        if ACTIONS.iter().any(|(start, end)| name.starts_with(start) && name.ends_with(end))
            || texts.clone().any(|text| name.contains(text))
            || (service == "sts" && !HARMLESS_IN_STS.contains(&&*name))
        {
            return Err(returns_credentials(&action));
        }
    }
    let is_refused = match path.segments() {
        // An object's key may hold anything, but only a `..` could lead to another path.
        Err(_) if is_s3 => ["accessgrants", "minio"].iter().any(|it| lenient(&path).contains(it)),
        Ok(_) if is_s3 => S3_PATHS.iter().any(|prefix| path.may_be_under(&Path::new(prefix))),
        Err(why) => return Err(format!("the path {why}")),
        Ok(segments) => texts.any(|text| segments.join("/").contains(text)),
    };
    if is_refused { Err(returns_credentials(path.as_str())) } else { Ok(()) }
}

fn returns_credentials(call: &str) -> String {
    format!("{call} would give the sandbox real credentials")
}

fn lenient(path: &Path) -> String {
    percent_encoding::percent_decode_str(path.as_str()).decode_utf8_lossy().to_lowercase()
}

/// Names are in lower case. Some parsers also split at `;`.
fn fields(form: &[u8]) -> impl Iterator<Item = (String, String)> {
    let pairs = form.split(|&byte| byte == b';').flat_map(form_urlencoded::parse);
    pairs.map(|(name, value)| (name.trim().to_lowercase(), value.trim().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_refused(service: &str, uri: &str, target: &str, body: &str) -> bool {
        let (head, ()) =
            http::Request::post(uri).header("x-amz-target", target).body(()).unwrap().into_parts();
        let is_s3 = service == "s3";
        let read = if must_read_body(&head, is_s3) { body } else { "" };
        check_call(&head, read.as_bytes(), service, is_s3).is_err()
    }

    #[test]
    fn a_call_in_a_form_that_no_sdk_sends_is_checked_too() {
        assert!(is_refused("s3", "/?uploads", "", "Action=AssumeRole"));
        assert!(!is_refused("s3", "/key?uploads", "", ""));
        assert!(is_refused("ecr", "/", "GetAuthorizationToken", "{}"));
        assert!(is_refused("ssm", "/", "AmazonSSM.GetParameter, AmazonSSM.CreateActivation", "{}"));
        assert!(!is_refused("ssm", "/", "AmazonSSM.GetParameter", "{}"));
    }
}
