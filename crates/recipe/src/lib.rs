//! Builds templates from container images and Dockerfiles. It runs no VM itself.
//!
//! A [`Recipe`] lists stages and steps; [`parse_dockerfile`] makes one. [`build`] runs it against
//! a [`Backend`], which supplies sandboxes and the cache. Images and build contexts are read in
//! place and sent to the guest as tar streams: none of their paths is used on the host.

mod builder;
mod config;
mod context;
mod dialler;
mod dockerfile;
mod image;
mod platform;
mod recipe;
mod request;
mod scope;
mod streams;
mod text;
mod tree;
mod words;

pub use builder::Options;
pub use builder::{Backend, Built, Event, Network, Process, Sandbox, Startup, Tail, build};
pub use config::{Command, Config, Healthcheck};
pub use context::pack_context;
pub use dialler::{Access, AddressRule, DialError, Dialler};
pub use dockerfile::parse_dockerfile;
pub use image::{Credentials, Reference, docker_credentials};
pub use recipe::{Action, Base, CopyFiles, Mount, MountKind, Recipe, Source, Stage, Start, Step};
pub use request::BuildTemplate;
pub use scope::Scope;
pub use streams::ByteStream;
pub use text::decode_text;
pub use warren_protocol::{ImportTarget, Mount as GuestMount};
pub use words::literal;
