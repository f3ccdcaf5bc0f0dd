//! `ferf pt`: Intel Processor Trace outside a perf.data.

mod caps;
mod decode;
mod dump;
mod encode;
mod flow_text;
mod images;
mod step;

use std::io::{self, Read};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};

#[derive(clap::Subcommand)]
pub enum Args {
    /// List the packets of a raw trace
    #[command(after_help = dump::EXAMPLES)]
    Dump(dump::Args),
    /// List the instructions of a raw trace
    #[command(after_help = decode::EXAMPLES)]
    Decode(decode::Args),
    /// Trace a command in software, or turn a listing of packets back into a raw trace
    #[command(after_help = encode::EXAMPLES)]
    Encode(encode::Args),
    /// Show what this CPU's Processor Trace can do, and the terms that intel_pt// takes
    Caps,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    match args {
        Args::Dump(args) => dump::run(args),
        Args::Decode(args) => decode::run(args),
        Args::Encode(args) => encode::run(args),
        Args::Caps => caps::run(),
    }
}

/// A whole file, or standard input for `-`.
fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let bytes = if path == Path::new("-") {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        std::fs::read(path)
    };
    bytes.with_context(|| format!("cannot read {}", path.display()))
}

fn read_trace(path: &Path) -> anyhow::Result<Vec<u8>> {
    let trace = read(path)?;
    ensure!(
        !trace.starts_with(b"PERFILE2"),
        "{} is a perf.data, not a raw trace; `ferf report -D` lists its packets, and `ferf script` decodes them",
        path.display()
    );
    Ok(trace)
}
