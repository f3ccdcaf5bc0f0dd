//! Times ferf beside perf and samply on real programs. docs/benchmark.md has the method and the figures.

mod analysis;
mod annotation;
mod clients;
mod counting;
mod jit;
mod measure;
mod pt_decoding;
mod pt_reading;
mod recorder;
mod resctrl;
mod setup;
mod stacks;
mod trace;

use std::path::PathBuf;

use clap::Parser;

use crate::setup::Setup;

/// Times ferf beside perf and samply on real programs, and prints Markdown tables.
#[derive(Parser)]
struct Cli {
    /// Where recordings are made, and found again by later runs
    #[arg(long, default_value = "target/bench")]
    dir: PathBuf,
    /// Run only the jobs whose names contain this
    #[arg(default_value = "")]
    only: String,
}

fn main() -> anyhow::Result<()> {
    let cli = Cli::parse();
    let setup = Setup::new(&cli.dir)?;
    analysis::run(&setup, &cli.only)?;
    annotation::run(&setup, &cli.only)?;
    clients::run(&setup, &cli.only)?;
    jit::run(&setup, &cli.only)?;
    pt_decoding::run(&setup, &cli.only)?;
    pt_reading::run(&setup, &cli.only)?;
    recorder::run(&setup, &cli.only)?;
    resctrl::run(&setup, &cli.only)?;
    trace::run(&setup, &cli.only)?;
    counting::run(&setup, &cli.only)
}
