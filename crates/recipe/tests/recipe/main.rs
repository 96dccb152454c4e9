//! Builds against a backend that records what it is asked.
#![allow(clippy::unwrap_used, clippy::panic)]

mod builder;
mod context;
mod copy;
mod dockerfile;
mod mounts;
mod recorder;
mod registry;
