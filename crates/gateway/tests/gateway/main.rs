//! The gateway between real clients and mock servers. Each test runs again in network, mount and
//! process namespaces of its own, with no route out, and so needs root.

// Helpers may panic too, though clippy knows only `#[test]` functions as tests.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod approvals;
mod lifecycle;
mod names;
mod postgres;
mod protocols;
mod restrictions;
mod secrets;
mod sites;
mod web;
mod world;
