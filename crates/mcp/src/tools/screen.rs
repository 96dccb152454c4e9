//! The tool that shows a desktop.

use schemars::JsonSchema;
use serde::Deserialize;
use warren_model::{Code, Result, Sandbox};

use super::{Effect, Sandboxes, Tool};
use crate::answer::{Answer, IMAGE_BYTES};
use crate::api::Request;

/// See a sandbox's desktop. To act on it, use run_command with xdotool, as in `xdotool mousemove
/// 300 200 click 1`, `xdotool type hello` or `xdotool key Return`. `xdg-open URL` opens a page.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Screenshot {
    /// A sandbox's id or name.
    sandbox: String,
}

impl Tool for Screenshot {
    const NAME: &'static str = "screenshot";
    const EFFECT: Effect = Effect::Reads;
    const NEEDS: Option<&'static str> = Some("desktop");

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        // A PNG of a page with photographs would pass the limit on images.
        let (path, mut image) = (["sandboxes", &id, "screen"], Vec::new());
        let mut reply = sandboxes.api.send(Request::get(&path).with("format", "jpeg")).await?;
        reply.read_past(IMAGE_BYTES, &mut image).await?;
        let mut answer = Answer::default();
        let refusal =
            |reason| Code::GuestError.because(format!("cannot show the screen: {reason}"));
        answer.show(&image).map_err(refusal)?;
        Ok(answer)
    }
}
