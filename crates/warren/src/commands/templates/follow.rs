//! Shows a build's log on stderr: as plain lines, and on a terminal with a bar beneath them.

use std::io::{Write, stderr};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::Method;
use warren_client::{Client, code_of, escape, patiently};
use warren_model::{BuildEvent, BuildLog, Code, limits};

const STEPS: &str = "{spinner} [{bar:24}] {wide_msg} {elapsed}";
const TRANSFER: &str = "{spinner} [{bar:24}] {msg} {bytes} of {total_bytes}";

/// A progress bar that clears itself when dropped.
fn bar(layout: &str, length: u64) -> ProgressBar {
    let bar =
        ProgressBar::new(length).with_style(style(layout)).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

fn style(layout: &str) -> ProgressStyle {
    ProgressStyle::with_template(layout)
        .unwrap_or_else(|_| ProgressStyle::default_bar())
        .progress_chars("=> ")
}

pub(super) fn transfer_bar(what: &'static str, bytes: u64) -> ProgressBar {
    bar(TRANSFER, bytes).with_message(what)
}

/// Returns at the log's end, or if a restart of the server has lost it.
pub(super) async fn follow(client: &Client, operation: &str) -> Result<()> {
    let mut view = View { bar: bar(STEPS, 1), step: (0, 1), summary: String::new() };
    let (path, mut cursor) = (["templates", "builds", operation, "log"], Some("0".to_owned()));
    while let Some(after) = &cursor {
        let page = || async {
            let request = client.request(Method::GET, &path).await?.header("prefer", "wait=25");
            request
                .query(&[("limit", limits::PAGE_ITEMS.end())])
                .query(&[("cursor", after)])
                .read()
                .await
        };
        let log: BuildLog = match patiently(page).await {
            Err(error) if code_of(&error) == Some(Code::NotFound) => break,
            log => log?,
        };
        let missed =
            (log.missed > 0).then(|| format!("    ({} lines are no longer kept)\n", log.missed));
        let lines = log.items.into_iter().filter_map(|event| view.take(event));
        let text: String =
            missed.into_iter().chain(lines.map(|line| escape(&line) + "\n")).collect();
        let _ = view.bar.suspend(|| stderr().write_all(text.as_bytes()));
        cursor = log.next_cursor;
    }
    Ok(())
}

struct View {
    bar: ProgressBar,
    /// The number of finished steps, and the total.
    step: (u64, u64),
    summary: String,
}

impl View {
    /// Moves the bar, and gives the line to print.
    fn take(&mut self, event: BuildEvent) -> Option<String> {
        match event {
            BuildEvent::Step { number, total, summary } => {
                (self.step, self.summary) =
                    ((number.saturating_sub(1) as u64, total as u64), escape(&summary));
                self.show(STEPS, self.step, self.summary.clone());
                Some(format!("[{number}/{total}] {summary}"))
            }
            BuildEvent::Download { bytes, total } if bytes < total => {
                self.show(TRANSFER, (bytes, total), "Downloading".into());
                None
            }
            BuildEvent::Download { total, .. } => {
                self.show(STEPS, self.step, self.summary.clone());
                Some(format!("    downloaded {}", crate::output::size(total)))
            }
            BuildEvent::Cached => Some("    (cached)".into()),
            BuildEvent::Output { line } => Some(format!("    {}", line.replace('\t', "    "))),
            BuildEvent::Note { message } => Some(format!("warren: {message}")),
        }
    }

    fn show(&self, layout: &str, (done, length): (u64, u64), message: String) {
        self.bar.set_style(style(layout));
        self.bar.set_length(length);
        self.bar.set_position(done);
        self.bar.set_message(message);
    }
}
