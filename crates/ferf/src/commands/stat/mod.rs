//! `ferf stat`: counts events of a command, running tasks or whole CPUs.

mod args;
mod display;
mod events;
mod results;
mod run;
mod slots;

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;

pub use args::Args;
use events::Selection;
use ferf_capture::Target;
use ferf_counts::Scope;
use ferf_host::{Host, Linux, Stop};
use results::Results;
use run::Runner;

use crate::measured;

pub const EXAMPLES: &str = "Examples:
  ferf stat make                                the usual counts of a command
  ferf stat -r 10 -e instructions:u ./bench     the mean of ten runs
  ferf stat -I 1000 -x, -p 1234                 a running process, each second, as CSV
  ferf stat record ./bench; ferf stat report    keep the counts in perf.data, and print them again";

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    args.check()?;
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let watches_cpus = matches!(args.other_target(1), Some(Target::Cpus { .. }));
    let selection = Selection::new(&*host, &args.events, watches_cpus, args.for_each_cgroup.len())?;
    args.target.check(selection.size)?;
    // A descriptor that the user forgot to open must not turn out to be one of ours.
    args.control.open()?;
    let out = args.display.open_output(args.display.output.as_deref())?;

    let scope = args.display.scope();
    let shown_scope = if scope == Scope::Cpu && !watches_cpus { Scope::Whole } else { scope };
    let mut results =
        Results::new(&args.display, &selection, args.display.printer(shown_scope, args.subject()), out);
    results.hides_zeros |= scope == Scope::Thread && watches_cpus;
    results.times.lists_runs = args.table;
    let stop = Stop::new()?;
    let mut runner = Runner { host, args, selection: &selection, stop: stop.clone(), results, runs: 0 };
    let mut status = None;
    while stop.signal().is_none() && (args.repeat == 0 || runner.runs < u64::from(args.repeat)) {
        // A run that failed is not hidden by a later one.
        status = runner.run()?.filter(|status| !status.success()).or(status);
        if args.repeat == 0 {
            runner.results.print_runs()?;
        }
    }
    runner.results.print_runs()?;
    Ok(measured::pass_on(stop.signal().map(ExitStatus::from_raw).or(status).unwrap_or_default()))
}
