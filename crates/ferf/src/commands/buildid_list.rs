//! `ferf buildid-list`: the build ids in a recording, or that of one binary.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use ferf_views::raw::{HexBytes, write_build_ids};

use crate::input::InputArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// Show the running kernel's build id
    #[arg(short, long)]
    kernel: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let out = &mut io::stdout().lock();
    let single = if args.kernel {
        Some(
            ferf_binaries::kernel_build_id()
                .context("the running kernel gives no build id in /sys/kernel/notes")?,
        )
    } else {
        ferf_binaries::read_build_id(args.input.path())
    };
    if let Some(id) = single {
        writeln!(out, "{}", HexBytes(&id))?;
    } else if let Some(damage) = write_build_ids(out, &mut args.input.open()?)? {
        let _ = writeln!(io::stderr(), "ferf: warning: the recording is read only up to damage {damage}");
    }
    Ok(ExitCode::SUCCESS)
}
