//! What every handler of the native API is given.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use utoipa_axum::router::OpenApiRouter;
use warren_control::Control;

use super::attach_tokens::Tokens;
use super::reply_budget::ReplyBudgets;
use crate::base::domain::Domain;
use crate::base::metrics::Metrics;
use crate::base::origin::Origin;

pub(crate) struct Api {
    pub(super) control: Arc<Control>,
    pub(super) origin: Origin,
    pub(super) domain: Domain,
    pub(super) tokens: Tokens,
    pub(super) reply_budgets: ReplyBudgets,
    pub(super) metrics: Arc<Metrics>,
    pub(super) stop: CancellationToken,
}

/// How a handler takes the [`Api`].
pub(super) type Shared = axum::extract::State<Arc<Api>>;

pub(super) type Table = OpenApiRouter<Arc<Api>>;
