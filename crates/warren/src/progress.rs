//! Slow steps, on stderr: with a spinner on a terminal, and as plain lines elsewhere.

use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::output;

/// A spinner that lasted less than this would only flicker.
const UNNOTICED: Duration = Duration::from_millis(500);

/// A spinner that clears itself when dropped.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub(crate) fn new() -> Self {
        let style = ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}");
        Self(
            ProgressBar::new_spinner()
                .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner())),
        )
    }

    /// Shows a spinner on a terminal while `work` is slow, and leaves no line behind.
    pub(crate) async fn during<T>(step: &str, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(outcome) = tokio::time::timeout(UNNOTICED, &mut work).await {
            return outcome;
        }
        let progress = Self::new();
        spin(&progress.0, step);
        work.await
    }

    pub(crate) fn step(&self, step: &str) {
        show(&self.0, step);
    }

    pub(crate) fn callback(&self) -> warren_node_api::Progress {
        let bar = self.0.clone();
        Arc::new(move |step| show(&bar, step))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

fn show(bar: &ProgressBar, step: &str) {
    if bar.is_hidden() {
        return output::note(step);
    }
    let done = bar.message();
    if !done.is_empty() {
        bar.println(format!("  {done}"));
    }
    bar.reset_elapsed();
    spin(bar, step);
}

fn spin(bar: &ProgressBar, step: &str) {
    bar.set_message(warren_client::escape(step));
    bar.enable_steady_tick(Duration::from_millis(100));
}
