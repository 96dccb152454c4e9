//! Code that runs in an interpreter, whose variables last.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    pub code: String,
    /// `python` by default, `bash` or `javascript`. Each keeps its own variables.
    pub language: Option<String>,
    /// For this code alone.
    pub env: Option<BTreeMap<String, String>>,
    /// Interrupts the code after this long. None by default.
    #[schema(minimum = 1, maximum = 315360000)]
    pub timeout_s: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct CodeResult {
    pub stdout: String,
    pub stderr: String,
    /// What the code displayed, and the value of its last expression.
    pub results: Vec<Displayed>,
    /// What it raised.
    pub error: Option<Raised>,
    pub timed_out: bool,
    /// There was more output than the limit, and only its start is here.
    pub truncated: bool,
}

/// One thing, in each form that it has.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Displayed {
    /// It is the value of the last expression.
    pub is_main_result: bool,
    pub text: Option<String>,
    pub html: Option<String>,
    pub markdown: Option<String>,
    pub svg: Option<String>,
    /// Base64.
    pub png: Option<String>,
    /// Base64.
    pub jpeg: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Raised {
    pub name: String,
    pub value: String,
    pub traceback: String,
}
