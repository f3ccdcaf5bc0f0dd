//! `ferf pt encode`: make a trace without the hardware.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub const EXAMPLES: &str = "Examples:
  ferf pt encode --function parse -- ./parser input    A perf.data with every branch of each call
  ferf pt dump a.pt | ferf pt encode -o b.pt           The same bytes again";

#[derive(clap::Args)]
pub struct Args {
    /// A listing in the form of `ferf pt dump` [default: standard input]
    listing: Option<PathBuf>,
    /// An x86-64 program to step, and its arguments
    #[arg(last = true, conflicts_with = "listing")]
    command: Vec<OsString>,
    /// Where to write the trace [default: standard output; with a command, perf.data]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    stepping: super::step::Args,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if !args.command.is_empty() {
        return super::step::run(&args.stepping, &args.command, args.output.as_deref());
    }
    let standard = Path::new("-");
    super::dump::assemble(
        args.listing.as_deref().unwrap_or(standard),
        args.output.as_deref().unwrap_or(standard),
    )
}
