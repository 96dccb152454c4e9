//! What every handler of E2B's API is given.

use std::sync::Arc;

use axum::Router;
use warren_control::Control;

use super::tokens::Tokens;
use crate::base::domain::Domain;
use crate::base::origin::Origin;

pub(crate) struct E2b {
    pub(super) control: Arc<Control>,
    pub(super) origin: Origin,
    pub(super) domain: Domain,
    pub(super) tokens: Tokens,
}

pub(super) type Shared = axum::extract::State<Arc<E2b>>;

pub(super) type Routes = Router<Arc<E2b>>;
