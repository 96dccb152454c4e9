//! Warren's tools for agents, over the Model Context Protocol.
//!
//! The `tools` are written once, as clients of the public HTTP API, which they reach through
//! `api`. `stdio` and `http` are the transports, and `server` speaks MCP on both. The operator's
//! [`Scope`] says which sandboxes a model gets, and `answer` bounds what it is told. Nothing is
//! remembered from one call to the next.

mod answer;
mod api;
mod http;
mod scope;
mod server;
mod stdio;
mod tools;

pub use crate::api::Prepare;
pub use crate::http::routes;
pub use crate::scope::Scope;
pub use crate::stdio::serve_stdio;

/// The size limit of one message from a client.
const MESSAGE_BYTES: usize = warren_model::limits::JSON_BODY_BYTES;
