//! The dependencies that all of a node's sandbox tasks share.

use std::sync::Arc;

use warren_node_api::RecordStore;

use crate::batches::Batches;
use crate::machines::Machines;
use crate::networks::Networks;

pub(crate) struct Services {
    pub machines: Arc<dyn Machines>,
    pub records: Arc<dyn RecordStore>,
    pub networks: Networks,
    pub batches: Batches,
}
