//! The objects of Warren's API, their limits and their errors.
//!
//! The server, the command line and the OpenAPI document all use these types, and their comments
//! are the API's reference. Requests refuse unknown fields; replies may gain fields.

mod access;
mod approval;
mod checkpoint;
mod code;
mod command;
mod error;
mod event;
mod file;
mod host;
mod id;
pub mod limits;
mod network;
mod operation;
mod page;
mod port;
mod sandbox;
mod secret;
mod settings;
#[cfg(feature = "sqlx")]
mod sql;
mod step;
mod storage;
mod template;
mod volume;

pub use access::*;
pub use approval::*;
pub use checkpoint::*;
pub use code::*;
pub use command::*;
pub use error::*;
pub use event::*;
pub use file::*;
pub use host::*;
pub use id::*;
pub use network::*;
pub use operation::*;
pub use page::*;
pub use port::*;
pub use sandbox::*;
pub use secret::*;
pub use settings::*;
pub use step::*;
pub use storage::*;
pub use template::*;
pub use volume::*;

/// On every reply about a sandbox. A request that carries it is refused unless it matches.
pub const GENERATION_HEADER: &str = "warren-generation";

/// Names the project that an admin's request acts in.
pub const PROJECT_HEADER: &str = "warren-project";

/// The word that stands for a plain enum value in the API, such as `paused`.
pub fn word(value: &impl serde::Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(word)) => word,
        _ => String::new(),
    }
}
