//! Screenshots of a desktop.

use std::time::Duration;

use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use warren_model::{Code, StartCommand};

use super::access::Subject;
use super::openapi::{Binary, GuestProblems};
use super::state::Table;
use crate::base::extract::Query;
use crate::base::problem::Result;

/// Above a 3840 by 2160 screen of pure noise.
const IMAGE_BYTES: usize = 32 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(60);
const QUOTED_BYTES: usize = 512;
const NOT_FOUND: i32 = 127;

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(take_screenshot))
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ImageFormat {
    #[default]
    Png,
    Jpeg,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Wanted {
    /// `png` by default.
    #[param(inline, nullable = false)]
    format: Option<ImageFormat>,
}

/// Take a screenshot
///
/// The sandbox must come from `desktop`. It is not a step.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/screen", tag = "commands", params(Wanted),
    responses((status = 200, content((Binary = "image/png"), (Binary = "image/jpeg"))), GuestProblems)
)]
async fn take_screenshot(subject: Subject, Query(wanted): Query<Wanted>) -> Result<Response> {
    let (format, signature): (_, &[u8]) = match wanted.format.unwrap_or_default() {
        ImageFormat::Png => ("png", b"\x89PNG"),
        ImageFormat::Jpeg => ("jpeg", b"\xff\xd8\xff"),
    };
    let command = StartCommand {
        cmd: vec!["warren-screenshot".into(), format.into()],
        timeout_s: Some(TIME_LIMIT.as_secs_f64()),
        ..StartCommand::default()
    };
    let (guest, mut image) = (subject.guest().await?, Vec::new());
    let mut keep = |data: &[u8]| {
        if image.len() <= IMAGE_BYTES {
            image.extend_from_slice(data);
        }
    };
    // A hostile guest may ignore the command's own limit.
    let exit = tokio::time::timeout(2 * TIME_LIMIT, guest.run_alone(command, &mut keep)).await;
    let exit = exit.map_err(|_| Code::GuestUnresponsive.because("no screenshot came"))??;
    let refusal = match exit.exit_code {
        0 if image.len() <= IMAGE_BYTES && image.starts_with(signature) => {
            let headers = [(X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
            let kind = [(CONTENT_TYPE, format!("image/{format}"))];
            return Ok((headers, kind, image).into_response());
        }
        0 => Code::GuestError
            .because(format!("the screenshot is not a {format} of up to {IMAGE_BYTES} bytes")),
        NOT_FOUND => Code::InvalidRequest
            .because("the sandbox has no screen, since its template does not come from `desktop`"),
        code => {
            let said = String::from_utf8_lossy(&image[..image.len().min(QUOTED_BYTES)]);
            Code::GuestError.because(format!(
                "the screenshot failed with {code}: {:?}. `warren-desktop` starts the display",
                said.trim()
            ))
        }
    };
    Err(refusal.into())
}
