//! The tools. Each is the type of its arguments, and the comments on that type are what a model
//! reads. A tool reaches a sandbox only by way of [`Sandboxes::find`].

mod files;
mod history;
mod jobs;
mod lifecycle;
mod ports;
mod run;
mod screen;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rmcp::model::{JsonObject, ToolAnnotations};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use warren_model::{Code, IdKind, Result, Sandbox, limits};

use crate::Scope;
use crate::answer::Answer;
use crate::api::{Api, Request};

pub(crate) static TOOLS: [Entry; 24] = [
    Entry::of::<lifecycle::Create>(),
    Entry::of::<lifecycle::List>(),
    Entry::of::<run::Command>(),
    Entry::of::<run::Code>(),
    Entry::of::<screen::Screenshot>(),
    Entry::of::<jobs::Start>(),
    Entry::of::<jobs::List>(),
    Entry::of::<jobs::Output>(),
    Entry::of::<jobs::Kill>(),
    Entry::of::<files::Read>(),
    Entry::of::<files::Write>(),
    Entry::of::<files::Edit>(),
    Entry::of::<files::List>(),
    Entry::of::<ports::Expose>(),
    Entry::of::<history::List>(),
    Entry::of::<history::Patch>(),
    Entry::of::<history::Undo>(),
    Entry::of::<lifecycle::Save>(),
    Entry::of::<lifecycle::Checkpoints>(),
    Entry::of::<lifecycle::Rollback>(),
    Entry::of::<lifecycle::Fork>(),
    Entry::of::<history::Promote>(),
    Entry::of::<lifecycle::Pause>(),
    Entry::of::<lifecycle::Delete>(),
];

/// The API client, and the scope that limits which sandboxes the tools may use.
pub(crate) struct Sandboxes {
    pub api: Box<Api>,
    pub scope: Scope,
}

impl Sandboxes {
    /// Finds a sandbox in scope. Use its id from then on: the name could move to another sandbox.
    async fn find(&self, reference: &str) -> Result<Sandbox> {
        if !IdKind::Sandbox.matches(reference) {
            limits::check_name(Some(reference), IdKind::Sandbox).map_err(|_| {
                Code::SandboxNotFound.because(format!("{reference:?} is not an id or a name"))
            })?;
        }
        let sandbox = self.api.read(Request::get(&["sandboxes", reference])).await?;
        self.scope.admit(&sandbox).map(|()| sandbox)
    }
}

/// Sets a tool's annotations, which clients use to decide whether to ask the user first.
enum Effect {
    Reads,
    /// Changes state, but destroys nothing.
    Adds,
    Destroys,
    /// Runs the model's own program, which may reach whatever the policy allows.
    Runs,
}

trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &'static str;
    const EFFECT: Effect;
    /// The built-in template that a sandbox must come from.
    const NEEDS: Option<&'static str> = None;

    fn call(self, sandboxes: &Sandboxes) -> impl Future<Output = Result<Answer>> + Send;
}

pub(crate) struct Entry {
    pub name: &'static str,
    pub needs: Option<&'static str>,
    pub describe: fn() -> rmcp::model::Tool,
    pub call: for<'a> fn(&'a Sandboxes, JsonObject) -> BoxFuture<'a, Result<Answer>>,
}

impl Entry {
    const fn of<T: Tool>() -> Self {
        Self { name: T::NAME, needs: T::NEEDS, describe: describe::<T>, call: call::<T> }
    }
}

fn describe<T: Tool>() -> rmcp::model::Tool {
    let mut schema = std::mem::take(schemars::schema_for!(T).ensure_object());
    schema.remove("title");
    let description = schema.remove("description").unwrap_or_default();
    let description = description.as_str().unwrap_or_default().replace('\n', " ");
    let hints = ToolAnnotations::new()
        .read_only(matches!(T::EFFECT, Effect::Reads))
        .destructive(matches!(T::EFFECT, Effect::Destroys | Effect::Runs))
        .open_world(matches!(T::EFFECT, Effect::Runs));
    rmcp::model::Tool::new(T::NAME, description, schema).with_annotations(hints)
}

fn call<T: Tool>(sandboxes: &Sandboxes, arguments: JsonObject) -> BoxFuture<'_, Result<Answer>> {
    let tool =
        serde_path_to_error::deserialize::<_, T>(Value::Object(arguments)).map_err(|error| {
            let place = match error.path().iter().len() {
                0 => "in the arguments".into(),
                _ => format!("at `{}` in the arguments", error.path()),
            };
            Code::InvalidRequest.because(format!("{place}: {}", error.inner()))
        });
    async move { tool?.call(sandboxes).await }.boxed()
}

/// Accepts line breaks, which the `base64` program writes.
fn from_base64(text: &str) -> Result<Vec<u8>, base64::DecodeError> {
    BASE64_STANDARD.decode(text.replace(['\r', '\n'], ""))
}
