//! `ferf pmu`: learn what a PMU's counters count, and how well.

mod discover;
mod table;
mod verify;

use std::process::ExitCode;

use anyhow::ensure;
use ferf_events::Pmu;
use ferf_host::Host;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Find out what raw event codes count, and write a table for `ferf events import`
    Discover(discover::Args),
    /// Tell whether a counter is exact and repeatable, and measure its skid
    Verify(verify::Args),
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    match args {
        Args::Discover(args) => discover::run(args),
        Args::Verify(args) => verify::run(args),
    }?;
    Ok(ExitCode::SUCCESS)
}

/// The PMU of each kind of core that is online.
fn core_pmus(host: &dyn Host) -> anyhow::Result<Vec<Pmu>> {
    let mut pmus = Pmu::all(host);
    pmus.retain(|pmu| pmu.is_core && pmu.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty()));
    ensure!(
        !pmus.is_empty(),
        "this machine has no hardware PMU, as is usual in a virtual machine; have the hypervisor expose it"
    );
    Ok(pmus)
}
