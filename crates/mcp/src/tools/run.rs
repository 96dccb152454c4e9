//! The tools that run commands and code. A program that fails is an answer, not a tool's error.

use schemars::JsonSchema;
use serde::Deserialize;
use warren_model::limits::{ARGUMENT_BYTES, EXEC_OUTPUT_BYTES, check_range, check_text};
use warren_model::{
    CodeResult, Displayed, Exec, ExecResult, Raised, Result, RunCode, Sandbox, in_a_shell,
};

use super::{Effect, Sandboxes, Tool, from_base64};
use crate::answer::Answer;
use crate::api::Request;

const DEFAULT_TIMEOUT_S: u32 = 60;
const LONGEST_TIMEOUT_S: u32 = 600;

/// Run a shell command in a sandbox, and return its exit code, stdout and stderr. Each call gets a
/// new shell, so `cd` and variables do not last, but files and background processes do. For a
/// server or a long job, use start_job. Long output loses its middle: send it to a file, and
/// use grep or read_file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Command {
    /// A sandbox's id or name.
    sandbox: String,
    /// For bash, or for sh if the sandbox has no bash.
    command: String,
    /// The working directory; the user's home by default.
    cwd: Option<String>,
    /// The command's input; none by default.
    stdin: Option<String>,
    /// Kills the command and all that it started after this many seconds; 60 by default.
    #[schemars(range(min = 1, max = LONGEST_TIMEOUT_S))]
    timeout_s: Option<u32>,
}

impl Tool for Command {
    const NAME: &'static str = "run_command";
    const EFFECT: Effect = Effect::Runs;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        check_text("command", &self.command, ARGUMENT_BYTES)?;
        let timeout_s = checked_timeout(self.timeout_s)?;
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let exec = Exec {
            cmd: in_a_shell(&self.command),
            cwd: self.cwd,
            stdin: self.stdin,
            timeout_s: Some(timeout_s.into()),
            ..Exec::default()
        };
        let (result, step): (ExecResult, _) =
            sandboxes.api.step(Request::post(&["sandboxes", &id, "exec"], &exec)?).await?;

        let mut status = format!("exit code {}", result.exit_code);
        if result.timed_out {
            status += &format!("; killed after {timeout_s} s, which `timeout_s` can raise");
        }
        if result.out_of_memory {
            status += "; the sandbox ran out of memory, and killed a process";
        }
        let mut answer = Answer::of(status);
        answer.tell_of_crash(result.notice);
        answer.quote("stdout", &result.stdout);
        answer.quote("stderr", &result.stderr);
        if result.truncated {
            answer.say(overflow());
        }
        Ok(answer.of_step(step))
    }
}

/// Run code in a sandbox's interpreter, as a notebook cell: variables and imports last between
/// calls. Returns what it prints, the value of its last expression, any exception, and charts as
/// images. Python has pandas and matplotlib; call `plt.show()` to see a chart. Long output loses
/// its middle. If the sandbox has no interpreter, use run_command.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Code {
    /// A sandbox's id or name.
    sandbox: String,
    /// The source of the cell.
    code: String,
    /// `python` by default, `bash` or `javascript`. Each has its own variables.
    language: Option<String>,
    /// Interrupts the code after this many seconds, and keeps the variables; 60 by default.
    #[schemars(range(min = 1, max = LONGEST_TIMEOUT_S))]
    timeout_s: Option<u32>,
}

impl Tool for Code {
    const NAME: &'static str = "run_code";
    const NEEDS: Option<&'static str> = Some(crate::scope::DEFAULT_TEMPLATE);
    const EFFECT: Effect = Effect::Runs;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let timeout_s = checked_timeout(self.timeout_s)?;
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let Self { code, language, .. } = self;
        let run = RunCode { code, language, env: None, timeout_s: Some(timeout_s) };
        let (result, step) =
            sandboxes.api.step(Request::post(&["sandboxes", &id, "code"], &run)?).await?;
        Ok(report(result, timeout_s).of_step(step))
    }
}

fn report(result: CodeResult, timeout_s: u32) -> Answer {
    let mut answer = Answer::of(match (result.timed_out, &result.error) {
        (true, _) => format!("interrupted after {timeout_s} s, which `timeout_s` can raise"),
        (false, Some(_)) => "failed".into(),
        (false, None) => "done".into(),
    });
    answer.quote("stdout", &result.stdout);
    answer.quote("stderr", &result.stderr);

    // Collect results into one block, since the guest's code decides how many there are.
    let (mut values, mut left_out) = (Vec::new(), Vec::new());
    for Displayed { text, markdown, html, svg, png, jpeg, .. } in result.results {
        match png.or(jpeg) {
            Some(image) => {
                left_out.extend(answer.show(&from_base64(&image).unwrap_or_default()).err())
            }
            None => values.extend(markdown.or(text).or(html).or(svg)),
        }
    }
    answer.quote("result", &values.join("\n"));
    if let Some(Raised { name, value, traceback }) = result.error {
        answer.quote("error", &without_colours(&format!("{name}: {value}\n{traceback}")));
    }
    if let Some(reason) = left_out.first() {
        answer.say(format!("Images left out: {}. The first because {reason}.", left_out.len()));
    }
    if result.truncated {
        answer.say(overflow());
    }
    answer
}

/// IPython colours its tracebacks, which would double their length.
fn without_colours(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let first = pieces.next();
    let rest = pieces.map(|piece| {
        let end = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        end.strip_prefix('m').unwrap_or(piece)
    });
    first.into_iter().chain(rest).collect()
}

fn checked_timeout(timeout_s: Option<u32>) -> Result<u32> {
    check_range("timeout_s", timeout_s, 1..=LONGEST_TIMEOUT_S)?;
    Ok(timeout_s.unwrap_or(DEFAULT_TIMEOUT_S))
}

fn overflow() -> String {
    format!(
        "Output after the first {} MiB was dropped, so its true end is not shown. Send it to a file.",
        EXEC_OUTPUT_BYTES >> 20
    )
}

#[cfg(test)]
mod tests {
    use rmcp::model::CallToolResult;
    use serde_json::json;

    use super::*;
    use crate::answer::TEXT_BYTES;

    #[test]
    fn a_flood_of_results_makes_a_short_answer_that_keeps_the_error() {
        let value = json!({"is_main_result": false, "text": "x".repeat(100)});
        let false_image = json!({"is_main_result": false, "png": "<script>"});
        let result = json!({
            "stdout": "", "stderr": "", "timed_out": false, "truncated": false,
            "results": ([vec![value; 1000], vec![false_image; 1000]].concat()),
            "error": {"name": "Oops", "value": "1", "traceback": "\x1b[0;31mline\x1b[0m 2"},
        });
        let answer = CallToolResult::from(report(serde_json::from_value(result).unwrap(), 1));
        let texts: Vec<_> = answer.content.iter().map(|it| &*it.as_text().unwrap().text).collect();
        let [status, values, error, images] = texts[..] else { panic!("{} blocks", texts.len()) };
        assert_eq!([status, error], ["failed", "error:\nOops: 1\nline 2"]);
        assert!(values.len() < TEXT_BYTES + 100 && values.contains("of 100999 bytes cut"));
        assert!(images.starts_with("Images left out: 1000."));
    }
}
