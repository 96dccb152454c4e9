//! The console's files are embedded, and Cargo would not notice a new one by itself.

fn main() {
    for folder in ["api", "pages", "sandbox", "styles", "ui", "vendor"] {
        println!("cargo::rerun-if-changed=../../console/{folder}");
    }
}
