//! `ferf stat`: counts events of a command, running tasks or whole CPUs.

mod args;
mod display;
mod events;
mod metrics;
mod recording;
mod resctrl;
mod results;
mod run;
mod slots;
#[cfg(test)]
mod tests;

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;

use anyhow::ensure;
pub use args::Args;
use events::Selection;
use ferf_capture::Target;
use ferf_counts::Scope;
use ferf_host::{Host, Linux, Stop};
use results::Results;
use run::Runner;

use crate::{measured, probed, spelling};

pub const EXAMPLES: &str = "Examples:
  ferf stat make                                the usual counts of a command
  ferf stat -r 10 -e instructions:u ./bench     the mean of ten runs
  ferf stat -I 1000 -x, -p 1234                 a running process, each second, as CSV
  ferf stat -e resctrl/mbm_total_bytes/ make    its memory traffic
  ferf stat record ./bench; ferf stat report    keep the counts in perf.data, and print them again";

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Flags can stand on both sides of `record` and `report`, so the line is read again without that word.
    let mut words: Vec<_> = std::env::args_os().skip(1).skip_while(|word| word != "stat").collect();
    let place = words.len().saturating_sub(args.command.len()).max(1);
    let word = args.command.first().filter(|_| words[place - 1] != "--").and_then(|word| word.to_str());
    let Some(word @ ("record" | "report")) = word else { return count(args, false) };
    words.remove(place);
    words.remove(0);
    let program = format!("ferf stat {word}").into();
    if word == "record" {
        count(spelling::parse(program, "stat", words), true)
    } else {
        recording::report(&spelling::parse(program, "stat report", words))
    }
}

fn count(mut args: Args, is_recorded: bool) -> anyhow::Result<ExitCode> {
    args.display.metric_only |= args.events.topdown;
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let mut forms = probed::forms(&*host, &args.events.event, args.other_target(1), &args.command, false)?;
    args.events.event = std::mem::take(&mut forms.texts);
    let args = &args;
    ensure!(!is_recorded || args.repeat == 1, "a recording holds one run; leave out -r");
    args.check()?;
    let watches_cpus = matches!(args.other_target(1), Some(Target::Cpus { .. }));
    let selection = Selection::new(&host, args)?;
    ensure!(
        !is_recorded || selection.resctrl.is_none(),
        "a recording of counts cannot hold resctrl events; use `ferf record --resctrl`"
    );
    // A resctrl event is read for every control group.
    args.target.check(if selection.resctrl.is_some() { usize::MAX } else { selection.size })?;
    // A descriptor that the user forgot to open must not turn out to be one of ours.
    args.control.open()?;
    ensure!(!is_recorded || selection.size > 0, "a recording needs an event; leave out -n");
    let path = args.display.output.as_deref();
    let file = is_recorded
        .then(|| super::record::output::choose(path.unwrap_or("perf.data".as_ref()), false))
        .transpose()?;
    let out = args.display.open_output(path.filter(|_| !is_recorded))?;

    let scope = args.display.scope();
    let shown_scope = if scope == Scope::Cpu && !watches_cpus { Scope::Whole } else { scope };
    let mut results =
        Results::new(&args.display, &selection, args.display.printer(shown_scope, args.subject()), out);
    results.hides_zeros |= scope == Scope::Thread && watches_cpus;
    results.times.lists_runs = args.table;
    let stop = Stop::new()?;
    let mut runner = Runner {
        host,
        args,
        selection: &selection,
        stop: stop.clone(),
        results,
        runs: 0,
        file,
        recording: None,
        monitoring: None,
    };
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
