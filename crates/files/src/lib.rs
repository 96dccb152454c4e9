//! The serving end of `warren_protocol`'s file requests. The agent runs it on a guest's disk, and a
//! confined worker runs it on a [`volume`], so that both behave alike.

pub mod connection;
pub mod failure;
pub mod files;
pub mod kernel;
pub mod users;
pub mod volume;
