//! A sandbox's metrics.

use std::time::Duration;

use axum::Json;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use warren_model::State;
use warren_node_api::Waking;

use super::access::Subject;
use super::state::Shared;
use crate::base::extract::Query;
use crate::base::problem::Result;

/// CPU use is measured over this long.
const METRICS_SPAN: Duration = Duration::from_millis(250);
/// E2B samples this often, so a period that ends within it counts as reaching now.
const METRICS_STEP_S: i64 = 5;

#[derive(Deserialize)]
pub(super) struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

/// No history is kept, so this returns one current sample, if the period includes now.
pub(super) async fn get(
    e2b: Shared,
    Subject(selected, _): Subject,
    Query(Period { start, end }): Query<Period>,
) -> Result<Json<Value>> {
    let now = Timestamp::now().as_second();
    if selected.sandbox().state != State::Running
        || start.is_some_and(|start| start > now)
        || end.is_some_and(|end| end < now - METRICS_STEP_S)
    {
        return Ok(Json(json!([])));
    }
    let guest = e2b.control.sandboxes.guest(&selected, Waking::NeverAndUncounted).await?;
    let earlier = guest.metrics().await?;
    tokio::time::sleep(METRICS_SPAN).await;
    let now = guest.metrics().await?;
    let span = now.measured_at.duration_since(earlier.measured_at).as_secs_f64();
    let busy = (now.cpu_seconds - earlier.cpu_seconds) / span / f64::from(now.vcpus);
    Ok(Json(json!([{
        "timestamp": now.measured_at,
        "timestampUnix": now.measured_at.as_second(),
        "cpuCount": now.vcpus,
        "cpuUsedPct": (100.0 * busy).clamp(0.0, 100.0),
        "memUsed": now.memory_used_bytes,
        "memTotal": now.memory_total_bytes,
        "memCache": now.memory_cache_bytes,
        "diskUsed": now.disk_used_bytes,
        "diskTotal": now.disk_total_bytes,
    }])))
}
