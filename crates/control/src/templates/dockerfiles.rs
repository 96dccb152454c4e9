//! The Dockerfiles under `templates/`, which are part of the program.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

use rust_embed::Embed;
use warren_model::{Code, Result, Size};
use warren_protocol::archive::{Kind, Member, Writer};
use warren_recipe::{Recipe, Start, parse_dockerfile};

use super::upload_files::unwritable;
use crate::{BASE, E2B_BASE, INTERPRETER};

#[derive(Embed)]
#[folder = "../../templates"]
#[exclude = "**/__pycache__/*"]
struct Files;

pub(super) struct BuiltIn {
    pub name: &'static str,
    /// Of sandboxes that ask for no other.
    pub size: Size,
    /// The disk is built at this size, since one can grow but not shrink.
    pub least_disk_mib: u32,
}

pub(super) static BUILT_IN: [BuiltIn; 4] = [
    BuiltIn { name: E2B_BASE, size: Size::DEFAULT, least_disk_mib: 2048 },
    BuiltIn { name: INTERPRETER, size: Size::DEFAULT, least_disk_mib: 2048 },
    BuiltIn {
        name: "desktop",
        size: Size { memory_mib: 2048, ..Size::DEFAULT },
        least_disk_mib: 2048,
    },
    BuiltIn {
        name: "docker",
        size: Size { memory_mib: 2048, disk_mib: 16384, ..Size::DEFAULT },
        least_disk_mib: 2048,
    },
];

/// Whether `name` is of a built-in template, which may not have been built yet.
pub fn is_built_in(name: &str) -> bool {
    name == BASE || BUILT_IN.iter().any(|it| it.name == name)
}

impl BuiltIn {
    pub(super) fn recipe(&self) -> Result<Recipe> {
        let dockerfile = Files::get(&format!("{}/Dockerfile", self.name));
        let dockerfile = dockerfile.ok_or_else(|| Code::Internal.because("no Dockerfile"))?;
        let recipe = parse_dockerfile(&dockerfile.data, &Default::default(), None)?;
        let start = (self.name != E2B_BASE).then(Start::default);
        Ok(Recipe { context: Some(self.name.into()), start, ..recipe })
    }

    /// The template's folder, as a tar archive.
    pub(super) fn context(&self, scratch: &Path) -> Result<File> {
        let pack = || -> io::Result<File> {
            let mut archive = Writer::new(tempfile::tempfile_in(scratch)?);
            for path in Files::iter() {
                let name = path.strip_prefix(self.name).and_then(|rest| rest.strip_prefix('/'));
                let Some((name, file)) = name.zip(Files::get(&path)) else { continue };
                // Embedded files have lost their modes.
                let mode = if file.data.starts_with(b"#!") { 0o755 } else { 0o644 };
                let member = Member::new(Kind::File { size: file.data.len() as u64 }, mode);
                archive.append(name.as_bytes(), &member, &*file.data)?;
            }
            let mut file = archive.finish()?;
            file.rewind().map(|()| file)
        };
        pack().map_err(unwritable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_dockerfile_parses() {
        for built_in in &BUILT_IN {
            assert_eq!(built_in.recipe().unwrap().stages.len(), 1, "{}", built_in.name);
        }
    }
}
