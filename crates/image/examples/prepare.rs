//! Prepares a guest and a base disk in a folder, to boot or inspect by hand. Run it as root.

use std::path::PathBuf;

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let dir = PathBuf::from(std::env::args_os().nth(1).context("usage: prepare DIR")?);
    let progress = |step: &str| eprintln!("{step}");
    warren_image::install_programs(&progress)?;
    println!("{:#?}", warren_image::prepare_guest(&dir.join("guest"), None, &progress)?);
    warren_image::build_debian_disk(warren_image::Flavour::Base, &dir.join("base.ext4"), &progress)
}
