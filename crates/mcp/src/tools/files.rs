//! The tools that read, write and list files.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::header::{CONTENT_LENGTH, CONTENT_RANGE};
use axum::http::{HeaderMap, Method};
use schemars::JsonSchema;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use warren_model::limits::{PATH_BYTES, check_path};
use warren_model::{Code, FileInfo, FileType, Page, Result, Sandbox, word};

use super::{Effect, Sandboxes, Tool, from_base64};
use crate::answer::{Answer, IMAGE_BYTES, TEXT_BYTES, clip, image_type};
use crate::api::{Reply, Request};

const EDITED_BYTES: usize = 8 << 20;
/// An attempt fails only when another writer has succeeded.
const EDIT_ATTEMPTS: u32 = 32;
const LISTED_FILES: u32 = 100;
/// Fits the longest valid file name. A hostile guest can report longer ones.
const LINE_BYTES: usize = 512;

/// Read a file in a sandbox. Text comes 16 KiB at a time, with a note of where to go on. A PNG or
/// JPEG comes as an image.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Read {
    /// A sandbox's id or name.
    sandbox: String,
    /// A relative path starts at the user's home.
    path: String,
    /// The byte to start at; 0 by default.
    offset: Option<u64>,
}

impl Tool for Read {
    const NAME: &'static str = "read_file";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        check_path("path", &self.path)?;
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let (path, offset) = (["sandboxes", &id, "files"], self.offset.unwrap_or(0));
        let last = offset.saturating_add(TEXT_BYTES as u64);
        // A range needs a true size, which files in /sys lack, so the start is read without one.
        let header = (offset > 0).then(|| ("range", format!("bytes={offset}-{last}")));
        let request = Request { header, ..Request::get(&path).with("path", self.path) };
        let mut reply = sandboxes.api.send(request).await?;

        let mut content = Vec::new();
        if !reply.headers.contains_key(CONTENT_RANGE) {
            skip(&mut reply, offset, &mut content).await?;
        }
        reply.read_past(TEXT_BYTES, &mut content).await?;
        if offset > 0 || image_type(&content).is_none() {
            return as_text(&content, offset, file_size(&reply.headers));
        }
        if content.len() > TEXT_BYTES {
            reply.read_past(IMAGE_BYTES, &mut content).await?;
        }
        let mut answer = Answer::default();
        let refusal =
            |reason| Code::InvalidRequest.because(format!("cannot show the image: {reason}"));
        answer.show(&content).map_err(refusal)?;
        Ok(answer)
    }
}

/// Skips `bytes` of a reply that ignored the range, as for a file in /proc, which reports no size.
/// Leaves the bytes read past them in `content`.
async fn skip(reply: &mut Reply, mut bytes: u64, content: &mut Vec<u8>) -> Result<()> {
    while bytes > 0 {
        reply.read_past(0, content).await?;
        if content.is_empty() {
            return Err(Code::RangeNotSatisfiable.because("`offset` is past the file's end"));
        }
        let skipped = bytes.min(content.len() as u64);
        content.drain(..skipped as usize);
        bytes -= skipped;
    }
    Ok(())
}

fn file_size(headers: &HeaderMap) -> Option<u64> {
    let header = headers.get(CONTENT_RANGE).or(headers.get(CONTENT_LENGTH))?;
    header.to_str().ok()?.rsplit('/').next()?.parse().ok()
}

/// `content` is longer than [`TEXT_BYTES`] if the file goes on.
fn as_text(content: &[u8], offset: u64, size: Option<u64>) -> Result<Answer> {
    // Cut at a UTF-8 character boundary, which is at most three bytes back.
    let continues = |at: &usize| content.get(*at).is_some_and(|byte| byte & 0xc0 == 0x80);
    let cut = (TEXT_BYTES - 3..=TEXT_BYTES).rev().find(|at| !continues(at)).unwrap_or(TEXT_BYTES);
    let shown = &content[..cut.min(content.len())];
    if shown.contains(&0) {
        return Err(Code::InvalidRequest
            .because("the file is not text, a PNG or a JPEG; look into it with run_command"));
    }
    if shown.is_empty() {
        return Ok(Answer::of("The file is empty."));
    }
    let mut answer = Answer::of(String::from_utf8_lossy(shown));
    if str::from_utf8(shown).is_err() {
        answer.say("Bytes that are not UTF-8 are shown as U+FFFD.");
    }
    if shown.len() < content.len() {
        let next = offset.saturating_add(shown.len() as u64);
        let of = size.map(|size| format!(" of {size}")).unwrap_or_default();
        answer.say(format!("Cut at byte {next}{of}. For more, call again with offset {next}."));
    }
    Ok(answer)
}

/// Write a file in a sandbox, in place of any that is there. Its folders are made if need be.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Write {
    /// A sandbox's id or name.
    sandbox: String,
    /// A relative path starts at the user's home.
    path: String,
    /// The whole of the file.
    content: String,
    /// Whether `content` is base64, for a file that is not text; false by default.
    base64: Option<bool>,
}

impl Tool for Write {
    const NAME: &'static str = "write_file";
    const EFFECT: Effect = Effect::Destroys;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        check_path("path", &self.path)?;
        let content = match self.base64 {
            Some(true) => from_base64(&self.content).map_err(|error| {
                Code::InvalidRequest.because(format!("`content` is not base64: {error}"))
            })?,
            _ => self.content.into_bytes(),
        };
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let (path, bytes) = (["sandboxes", &id, "files"], content.len());
        let request = Request::new(Method::PUT, &path).with("path", self.path);
        let (file, step): (FileInfo, _) =
            sandboxes.api.step(Request { body: content.into(), ..request }).await?;
        let path = format!("{:?}", file.path);
        Ok(Answer::of(format!("Wrote {bytes} bytes to {}.", clip(&path, PATH_BYTES))).of_step(step))
    }
}

/// Replace a piece of a text file in a sandbox, and leave the rest as it is. Read the file first.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Edit {
    /// A sandbox's id or name.
    sandbox: String,
    /// A relative path starts at the user's home.
    path: String,
    /// The exact text to replace. It must occur once, unless `all` is set.
    old: String,
    /// What takes its place.
    new: String,
    /// Whether to replace every occurrence; false by default.
    all: Option<bool>,
}

impl Tool for Edit {
    const NAME: &'static str = "edit_file";
    const EFFECT: Effect = Effect::Destroys;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        check_path("path", &self.path)?;
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let lock = edit_lock(&id);
        let _turn = lock.lock().await;
        for _ in 1..EDIT_ATTEMPTS {
            match self.attempt(sandboxes, &id).await {
                Err(error) if error.code == Code::PreconditionFailed => {}
                outcome => return outcome,
            }
        }
        self.attempt(sandboxes, &id).await
    }
}

/// Clients call tools in parallel, and edits that take turns leave no failed attempts in the
/// history. Over HTTP each call has a server of its own, so the locks are the process's.
fn edit_lock(sandbox: &str) -> Arc<Mutex<()>> {
    static LOCKS: parking_lot::Mutex<BTreeMap<String, Arc<Mutex<()>>>> =
        parking_lot::Mutex::new(BTreeMap::new());
    let mut locks = LOCKS.lock();
    locks.retain(|_, lock| Arc::strong_count(lock) > 1);
    locks.entry(sandbox.into()).or_default().clone()
}

impl Edit {
    /// Fails if someone else, such as another replica, changes the file meanwhile.
    async fn attempt(&self, sandboxes: &Sandboxes, sandbox: &str) -> Result<Answer> {
        let (path, mut content) = (["sandboxes", sandbox, "files"], Vec::new());
        let mut reply = sandboxes.api.send(Request::get(&path).with("path", &self.path)).await?;
        reply.read_past(EDITED_BYTES, &mut content).await?;
        let (edited, count) =
            self.apply(&content).map_err(|why| Code::InvalidRequest.because(why))?;
        let request = Request::new(Method::PUT, &path)
            .with("path", &self.path)
            .with("if_sha256", hex::encode(Sha256::digest(&content)));
        let (_, step): (FileInfo, _) =
            sandboxes.api.step(Request { body: edited.into(), ..request }).await?;
        Ok(Answer::of(format!("Replaced {count}.")).of_step(step))
    }

    fn apply(&self, content: &[u8]) -> Result<(String, usize), String> {
        let too_large =
            || format!("the file would have over {EDITED_BYTES} bytes; use run_command");
        if content.len() > EDITED_BYTES {
            return Err(too_large());
        }
        let text = str::from_utf8(content).map_err(|_| "the file is not UTF-8; use run_command")?;
        // A model writes LF, whatever the file has.
        let is_crlf =
            text.contains("\r\n") && text.matches("\r\n").count() == text.matches('\n').count();
        let [old, new] = [&self.old, &self.new].map(|piece| match is_crlf {
            true => piece.replace("\r\n", "\n").replace('\n', "\r\n"),
            false => piece.clone(),
        });
        match text.matches(&old).count() {
            _ if old.is_empty() => Err("`old` is empty; write_file makes a file".into()),
            0 => Err("`old` is not in the file; copy it exactly, with its spaces".into()),
            count @ 2.. if self.all != Some(true) => {
                Err(format!("`old` occurs {count} times; give more of its context, or set `all`"))
            }
            count if text.len() - count * old.len() + count * new.len() > EDITED_BYTES => {
                Err(too_large())
            }
            count => Ok((text.replace(&old, &new), count)),
        }
    }
}

/// List a folder in a sandbox, by name, 100 entries at a time. Each line has a type, a name in
/// quotes, and a file's size in bytes or a link's target.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {
    /// A sandbox's id or name.
    sandbox: String,
    /// The user's home by default, where a relative path starts too.
    path: Option<String>,
    /// From an earlier call, for more.
    cursor: Option<String>,
}

impl Tool for List {
    const NAME: &'static str = "list_files";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let folder = self.path.unwrap_or_else(|| ".".into());
        check_path("path", &folder)?;
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let path = ["sandboxes", &id, "files", "list"];
        let request = Request::get(&path).with("path", folder).page(LISTED_FILES, self.cursor);
        let page: Page<FileInfo> = sandboxes.api.read(request).await?;
        if page.items.is_empty() {
            return Ok(Answer::of("There are no entries."));
        }
        let mut answer = Answer::of(page.items.iter().map(line).collect::<Vec<_>>().join("\n"));
        if let Some(cursor) = page.next_cursor {
            let cursor = serde_json::Value::from(clip(&cursor, PATH_BYTES));
            answer.say(format!("There are more entries. Call again with cursor {cursor}."));
        }
        Ok(answer)
    }
}

/// Names are quoted, so that none can pass for two entries.
fn line(FileInfo { name, kind, size, link_target, .. }: &FileInfo) -> String {
    let detail = match (kind, link_target) {
        (FileType::File, _) => format!(" {size}"),
        (_, Some(target)) => format!(" -> {target:?}"),
        _ => String::new(),
    };
    clip(&format!("{} {name:?}{detail}", word(kind)), LINE_BYTES).into_owned()
}
