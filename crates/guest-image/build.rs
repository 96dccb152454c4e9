//! Builds the guest agent as a static program, for the crate to embed.
//!
//! Cargo cannot yet depend on a binary that is built with other flags, so this runs a second cargo.
//! Setting `WARREN_AGENT` to the absolute path of an agent embeds that one instead.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    println!("cargo::rerun-if-env-changed=WARREN_AGENT");
    let agent = match env::var("WARREN_AGENT") {
        Ok(path) => {
            println!("cargo::rerun-if-changed={path}");
            PathBuf::from(path)
        }
        Err(_) => build_agent(&out_dir)?,
    };
    fs::copy(agent, out_dir.join("agent"))?;
    Ok(())
}

fn build_agent(out_dir: &Path) -> Result<PathBuf, Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../agent");
    println!("cargo::rerun-if-changed=../files");
    println!("cargo::rerun-if-changed=../protocol");

    // OUT_DIR is TARGET_DIR/PROFILE/build/PACKAGE/out, and differs between check and build. One
    // folder beside the profiles serves them all, and is outside the outer cargo's lock.
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(out_dir).join("agent");

    let mut cargo = Command::new(env::var_os("CARGO").ok_or("CARGO is not set")?);
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(configures_outer_build) {
            cargo.env_remove(name);
        }
    }
    let status = cargo
        .args(["build", "--release", "--locked", "--package", "warren-agent", "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .env("CARGO_PROFILE_RELEASE_STRIP", "true")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build: see cargo's output above".into());
    }
    Ok(target_dir.join(TARGET).join("release/warren-agent"))
}

fn configures_outer_build(variable: &str) -> bool {
    ["CARGO_BUILD_", "CARGO_PROFILE_", "CARGO_INCREMENTAL", "CLIPPY_", "RUSTFLAGS"]
        .iter()
        .any(|prefix| variable.starts_with(prefix))
        || matches!(variable, "RUSTC_WRAPPER" | "RUSTC_WORKSPACE_WRAPPER")
}
