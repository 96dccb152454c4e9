//! What may be signed with an AWS key, and the signing itself. Pure.
//!
//! The guest's SDK signs with placeholder keys, which tells us the service and the region. That
//! signature is not checked: it is replaced.

mod calls;
mod hosts;

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    self, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode,
};
use aws_sigv4::sign::v4;
use http::header::{AUTHORIZATION, HOST};
use http::request::Parts;
use http::{HeaderMap, HeaderValue};

pub(crate) use self::calls::{check_call, must_read_body};
pub(crate) use self::hosts::is_host_of;
use crate::verdict::{Reason, Verdict};

pub(crate) const VARIABLES: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const PAYLOAD_HASH: &str = "x-amz-content-sha256";
const PLACEHOLDER: &str = "Credential=warren-placeholder-AWS_ACCESS_KEY_ID/";

pub(crate) fn refused(why: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::AwsRefused, why)
}

/// What the guest's own signature says.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Scope {
    pub region: String,
    pub service: String,
    signed_headers: Vec<String>,
    is_form: bool,
}

impl Scope {
    /// `None` if the request is not signed with the placeholder, and so asks for no signature.
    pub(crate) fn of(headers: &HeaderMap) -> Result<Option<Self>, Verdict> {
        let text = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let Some((algorithm, rest)) = text.and_then(|text| text.split_once(PLACEHOLDER)) else {
            return Ok(None);
        };
        let is_word = |word: &str| {
            (1..=64).contains(&word.len())
                && word
                    .bytes()
                    .all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-')
        };
        let mut fields = rest.split(',').map(str::trim);
        let scope = Vec::from_iter(fields.next().unwrap_or_default().split('/'));
        let signed = fields.find_map(|field| field.strip_prefix("SignedHeaders="));
        match (algorithm.trim(), &scope[..], signed) {
            ("AWS4-HMAC-SHA256", &[_, region, service, "aws4_request"], Some(signed))
                if is_word(region) && is_word(service) =>
            {
                let signed_headers = signed.split(';').map(Into::into).collect();
                let (region, service) = (region.into(), service.into());
                Ok(Some(Self { region, service, signed_headers, is_form: calls::is_form(headers) }))
            }
            _ => Err(refused("only Signature Version 4 can be signed, for one region")),
        }
    }

    pub(crate) fn is_s3(&self) -> bool {
        matches!(&*self.service, "s3" | "s3express" | "s3-outposts" | "s3-object-lambda")
    }

    /// Replaces the guest's signature. `body` is `None` if it is streamed: the guest's own hash
    /// is then signed, and the server compares it with what arrives.
    pub(crate) fn sign(
        &self,
        head: &mut Parts,
        body: Option<&[u8]>,
        credentials: Credentials,
        time: SystemTime,
    ) -> Result<(), Verdict> {
        for name in ["authorization", "x-amz-date", "x-amz-security-token"] {
            head.headers.remove(name);
        }
        let text = |value| str::from_utf8(HeaderValue::as_bytes(value)).map_err(refused);
        let payload = match (head.headers.get(PAYLOAD_HASH).map(text).transpose()?, body) {
            (Some(hash), _) if hash.starts_with("STREAMING-AWS4") => {
                return Err(refused(
                    "chunks cannot be signed one by one; turn chunked encoding off",
                ));
            }
            (Some(hash), _) => SignableBody::Precomputed(hash.into()),
            (None, body) => body.map_or(SignableBody::UnsignedPayload, SignableBody::Bytes),
        };
        let mut headers = Vec::new();
        for (name, value) in &head.headers {
            let is_listed = self.signed_headers.iter().any(|listed| listed == name.as_str());
            if is_listed || name == HOST || name.as_str().starts_with("x-amz-") {
                headers.push((name.as_str(), text(value)?));
            }
        }
        // The library leaves out a default port, which the server would not.
        let authority = head.uri.authority().map(|authority| ("host", authority.as_str()));
        headers.extend(authority);

        let mut settings = SigningSettings::default();
        if self.is_s3() {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        let (identity, uri) = (credentials.into(), head.uri.to_string());
        let parameters = v4::SigningParams::builder().identity(&identity).settings(settings);
        let parameters = parameters.region(&self.region).name(&self.service).time(time);
        let parameters = parameters.build().map_err(refused)?.into();
        let request = SignableRequest::new(head.method.as_str(), uri, headers.into_iter(), payload);
        // The library's own message could quote a header.
        let failed = || refused("the request cannot be signed");
        let signed = request.and_then(|request| http_request::sign(request, &parameters));
        for header in signed.map_err(|_| failed())?.into_parts().0.into_parts().0 {
            let mut value = HeaderValue::from_str(header.value()).map_err(|_| failed())?;
            value.set_sensitive(true);
            head.headers.insert(header.name(), value);
        }
        Ok(())
    }

    pub(crate) fn error_form(&self) -> ErrorForm {
        match &*self.service {
            _ if self.is_s3() => ErrorForm::Xml("", ""),
            "ec2" => ErrorForm::Xml("<Response><Errors>", "</Errors></Response>"),
            _ if self.is_form => ErrorForm::Xml("<ErrorResponse>", "</ErrorResponse>"),
            _ => ErrorForm::Json,
        }
    }
}

/// How an error must look for a service's SDK to print it.
pub(crate) enum ErrorForm {
    /// What stands before the `Error` element, and after it.
    Xml(&'static str, &'static str),
    Json,
}

impl ErrorForm {
    /// Returns the content type and the body.
    pub(crate) fn render(&self, message: &str) -> (&'static str, String) {
        match self {
            Self::Xml(before, after) => {
                let message = message.replace('&', "&amp;").replace('<', "&lt;");
                let error = format!("<Code>AccessDenied</Code><Message>{message}</Message>");
                ("application/xml", format!("{before}<Error>{error}</Error>{after}"))
            }
            Self::Json => {
                let error =
                    serde_json::json!({"__type": "AccessDeniedException", "message": message});
                ("application/json", error.to_string())
            }
        }
    }
}
