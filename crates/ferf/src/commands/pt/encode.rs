//! `ferf pt encode`: make a trace without the hardware.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub const EXAMPLES: &str = "Example:\n  ferf pt dump a.pt | ferf pt encode -o b.pt    The same bytes again";

#[derive(clap::Args)]
pub struct Args {
    /// A listing in the form of `ferf pt dump` [default: standard input]
    listing: Option<PathBuf>,
    /// Where to write the trace [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let standard = Path::new("-");
    super::dump::assemble(
        args.listing.as_deref().unwrap_or(standard),
        args.output.as_deref().unwrap_or(standard),
    )
}
