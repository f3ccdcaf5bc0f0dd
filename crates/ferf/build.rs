//! Links the program at a fixed address.
//!
//! Its tables, the disassemblers' above all, hold some 30,000 pointers. At a random address the loader would
//! rewrite them all before every command, which `stat true` would notice.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A static program has other start-up files, which `-no-pie` does not replace.
    let is_static = var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if var("CARGO_CFG_TARGET_ENV").is_ok_and(|name| name == "gnu") && !is_static {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
