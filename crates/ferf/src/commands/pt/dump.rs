//! `ferf pt dump`, and the way back from its listing to bytes.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use ferf_intel_pt::listing;

use crate::output;

pub const EXAMPLES: &str = "Example:\n  ferf pt dump trace.pt | grep pip    Every change of CR3";

#[derive(clap::Args)]
pub struct Args {
    /// The raw trace, or - for standard input
    trace: PathBuf,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let trace = super::read_trace(&args.trace)?;
    let undecoded = output::to_stdout(|out| listing::list(&trace, out))?;
    if undecoded != 0 {
        output::warn([format!(
            "{undecoded} of {} bytes are not packets, and are listed as `raw`",
            trace.len()
        )]);
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes the bytes that a listing stands for. Either path may be `-`.
pub fn assemble(source: &Path, target: &Path) -> anyhow::Result<ExitCode> {
    let standard = Path::new("-");
    ensure!(
        target != standard || !io::stdout().is_terminal(),
        "a trace is not text; name a file with -o, or redirect the output"
    );
    let text = super::read(source)?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let name = if source == standard { Path::new("standard input") } else { source };
    let mut trace = Vec::new();
    for (index, line) in text.split(|&byte| byte == b'\n').enumerate() {
        let mut add = || {
            let line =
                str::from_utf8(line).map_err(|_| anyhow!("this is not UTF-8 text; save it as such"))?;
            // A lone carriage return ends a line too, and with it a comment.
            anyhow::Ok(line.split('\r').try_for_each(|line| listing::assemble(line, &mut trace))?)
        };
        add().with_context(|| format!("{}, line {}", name.display(), index + 1))?;
    }
    output::to_path(target, |out| out.write_all(&trace))?;
    Ok(ExitCode::SUCCESS)
}
