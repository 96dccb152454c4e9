//! Builds against a backend that records what it is asked.
#![allow(clippy::unwrap_used, clippy::panic)]

mod builder;
mod context;
mod dockerfile;
mod recorder;
mod registry;
