//! Tool results, as a model sees them. Every part is bounded, and says if it was truncated.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{CallToolResult, ContentBlock};
use warren_model::{Code, Error, word};

/// The limit on one stream, value or part of a file: about 4,000 tokens.
pub(crate) const TEXT_BYTES: usize = 16 << 10;
/// The limit on one image: about ten times a typical chart.
pub(crate) const IMAGE_BYTES: usize = 1 << 20;
const IMAGES: usize = 4;
const ERROR_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct Answer {
    blocks: Vec<ContentBlock>,
    images: usize,
}

impl Answer {
    /// Does not truncate, so `text` must be our own or already bounded.
    pub(crate) fn of(text: impl Into<String>) -> Self {
        let mut answer = Self::default();
        answer.say(text);
        answer
    }

    pub(crate) fn say(&mut self, text: impl Into<String>) {
        self.blocks.push(ContentBlock::text(text));
    }

    pub(crate) fn of_step(mut self, step: Option<u64>) -> Self {
        step.into_iter().for_each(|n| self.say(format!("This was step {n}.")));
        self
    }

    pub(crate) fn tell_of_crash(&mut self, notice: Option<String>) {
        if let Some(notice) = notice {
            self.say(format!("The sandbox crashed before this command: {notice}"));
        }
    }

    /// A guest's text gets a block of its own, under our heading.
    pub(crate) fn quote(&mut self, heading: &str, text: &str) {
        if !text.is_empty() {
            self.say(format!("{heading}:\n{}", clip(text, TEXT_BYTES)));
        }
    }

    /// Adds an image. Its type is detected from its bytes, not taken from the guest: a model's API
    /// rejects the whole conversation if an image has the wrong media type.
    pub(crate) fn show(&mut self, image: &[u8]) -> Result<(), String> {
        let media_type = image_type(image).ok_or("it is neither a PNG nor a JPEG")?;
        if image.len() > IMAGE_BYTES {
            return Err(format!("it has more than {IMAGE_BYTES} bytes; make a smaller one"));
        }
        if !has_its_end(image) {
            return Err("it is cut short".into());
        }
        if self.images == IMAGES {
            return Err(format!("a call returns {IMAGES} images at most"));
        }
        self.images += 1;
        self.blocks.push(ContentBlock::image(BASE64_STANDARD.encode(image), media_type));
        Ok(())
    }
}

impl From<Answer> for CallToolResult {
    fn from(answer: Answer) -> Self {
        Self::success(answer.blocks)
    }
}

/// Reports a tool error, not a protocol error, so that the model sees it.
pub(crate) fn failure(Error { code, detail, .. }: Error) -> CallToolResult {
    // The API's advice assumes access to all its routes, so add advice in terms of the tools.
    let advice = match code {
        Code::SandboxNotFound => "Call list_sandboxes, or create_sandbox.",
        Code::FileNotFound => "Call list_files to see what is there.",
        Code::CommandNotFound => "Call list_jobs.",
        Code::StepNotFound | Code::StateGone => "Call list_steps.",
        Code::SandboxFailed => "Call rollback, or delete_sandbox and create another.",
        Code::QuotaExceeded | Code::NoCapacity => {
            "Delete or pause sandboxes that you no longer need, or tell the user."
        }
        Code::Interrupted => "The call may have taken effect; check before you repeat it.",
        Code::Unauthenticated | Code::TemplateNotFound | Code::SandboxPaused | Code::Internal => {
            "Only the operator can mend this; tell the user."
        }
        _ if code.retryable() => "The same call may succeed in a moment.",
        _ => "",
    };
    let text = format!("{}: {}\n{advice}", word(&code), clip(&detail, ERROR_BYTES));
    CallToolResult::error(vec![ContentBlock::text(text.trim_end())])
}

pub(crate) fn image_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        _ => None,
    }
}

/// Whether the image has its end marker. Both PNG and JPEG may have trailing data after it.
fn has_its_end(image: &[u8]) -> bool {
    let end: &[u8] = if image.starts_with(b"\xff") { b"\xff\xd9" } else { b"IEND\xaeB`\x82" };
    image.windows(end.len()).rev().any(|window| window == end)
}

/// Keeps `limit` bytes, from both ends: the start says what ran, and the end how it went.
pub(crate) fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let head = &text[..text.floor_char_boundary(limit / 2)];
    let tail = &text[text.ceil_char_boundary(text.len() - limit / 2)..];
    let cut = text.len() - head.len() - tail.len();
    format!("{head}[… {cut} of {} bytes cut here …]{tail}", text.len()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_keeps_whole_characters_and_counts_the_rest() {
        assert_eq!(clip("aé☕☕éz", 12), "aé☕☕éz");
        assert_eq!(clip("aé☕☕éz", 11), "aé[… 6 of 12 bytes cut here …]éz");
        assert_eq!(clip("☕☕", 1), "[… 6 of 6 bytes cut here …]");
    }

    #[test]
    fn only_a_few_small_images_of_known_types_are_shown() {
        let jpeg = |bytes| [vec![0xff, 0xd8], vec![0xff; bytes - 3], vec![0xd9]].concat();
        let mut answer = Answer::default();
        assert!(answer.show(b"<svg/>").is_err());
        assert_eq!(answer.show(&jpeg(100)[..99]), Err("it is cut short".into()));
        assert!(answer.show(&jpeg(IMAGE_BYTES + 1)).is_err());
        let shown = (0..=IMAGES).filter(|_| answer.show(&jpeg(IMAGE_BYTES)).is_ok()).count();
        assert_eq!((shown, answer.blocks.len()), (IMAGES, IMAGES));
    }
}
