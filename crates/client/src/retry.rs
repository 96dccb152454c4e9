//! Retries that ride out a server restart.

use std::time::{Duration, Instant};

use anyhow::Result;
use backon::{ConstantBuilder, Retryable};
use warren_model::Code;

use crate::{Unreached, code_of};

/// How long a command that is under way waits for its server to come back.
const TIMEOUT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(500);

/// Repeats a request while the server, or a part of its cluster, is stopping or down. The request
/// must be idempotent.
pub async fn patiently<T, F: Future<Output = Result<T>>>(request: impl FnMut() -> F) -> Result<T> {
    const AWAY: [Code; 3] = [Code::Interrupted, Code::NodeUnavailable, Code::StorageUnavailable];
    retry_while(request, |error| {
        error.is::<Unreached>() || code_of(error).is_some_and(|code| AWAY.contains(&code))
    })
    .await
}

/// Repeats a request only while it is certain that the server never saw it.
pub async fn at_most_once<T, F: Future<Output = Result<T>>>(
    request: impl FnMut() -> F,
) -> Result<T> {
    retry_while(request, |error| matches!(error.downcast_ref(), Some(Unreached::NotSent(_)))).await
}

async fn retry_while<T, F: Future<Output = Result<T>>>(
    request: impl FnMut() -> F,
    may_pass: fn(&anyhow::Error) -> bool,
) -> Result<T> {
    // Counted from the first failure, since a request may have waited long before it.
    let mut first_failure = None;
    let is_worth_it = |error: &anyhow::Error| {
        may_pass(error) && first_failure.get_or_insert_with(Instant::now).elapsed() < TIMEOUT
    };
    let forever = ConstantBuilder::new().with_delay(RETRY).without_max_times();
    request.retry(forever).when(is_worth_it).await
}
