//! A client for the HTTP API. The command line, the MCP tools and the benchmark all use it.
//!
//! A [`Client`] asks its [`Locator`] for the server's [`Endpoint`], which makes each [`Request`]. A
//! refusal is a [`Refused`] error, and a server that is not there is [`Unreached`].

mod client;
mod endpoint;
mod error;
mod escape;
mod request;
mod retry;

pub use client::{Client, Locator};
pub use endpoint::{Endpoint, parse_url};
pub use error::{Refused, Unreached, code_of};
pub use escape::{escape, misleads};
pub use request::{InProcess, Request};
pub use retry::{at_most_once, patiently};
