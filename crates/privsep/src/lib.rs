//! Privilege separation. The server is root, so it leaves the parsing of guests' traffic to workers.
//!
//! The server starts a [`Worker`] with a socket as its standard input. The worker calls [`confine`]
//! before it reads anything. After that it can open no file and make no connection: it has only
//! the descriptors that the server sends it over their [`Link`]. A worker that serves files
//! calls [`confine_to`], and keeps those folders too.

mod confinement;
mod filter;
mod frame;
mod link;
mod worker;

pub use confinement::{Folder, Root, confine, confine_to};
pub use link::{Call, Calls, Link, Responder};
pub use worker::{Worker, command, spawn};
