//! `ferf trace`: the system calls of a command, running tasks or whole CPUs, live or from a recording.

mod args;
pub(super) mod calls;
mod live;
mod open_files;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;

use anyhow::{Context, ensure};
pub use args::Args;
use args::Subcommand;
use calls::Calls;
use ferf_syscalls::Selection;
use ferf_views::{notes, trace};

use super::record;
use crate::input::InputArgs;
use crate::output;

pub const EXAMPLES: &str = "Examples:
  ferf trace ls                                  every call of a command and its children
  ferf trace --failure -e 'open*' -p 1234        the files that a process fails to open
  ferf trace -a --duration 10 --call-graph fp    the slow calls of the whole machine, with their stacks
  ferf trace -s make                             counts and times, by thread
  ferf trace record make && ferf trace -i perf.data";

pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    if let Some(Subcommand::Record(args)) = args.record.take() {
        return record_calls(*args);
    }
    let Some(path) = &args.input else { return live::run(&args) };
    let (spec, options) = (args.spec(&args.events()?), args.naming.options()?);
    let mut reader = InputArgs::named(path, args.force).open()?;
    let identity = |path: &std::path::Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    ensure!(
        args.output.as_deref().and_then(identity).is_none_or(|output| Some(output) != identity(path)),
        "the text would replace the recording; give -o another name"
    );
    let summary = trace::write(&mut destination(&args)?, &mut reader, &options, &spec, &|| {})?;
    output::warn(notes::about_input(&summary));
    Ok(ExitCode::SUCCESS)
}

fn record_calls(mut args: record::Args) -> anyhow::Result<ExitCode> {
    ensure!(!args.wall.is_on(), "--wall cannot go with trace record");
    ensure!(
        args.event.iter().all(|text| text.contains(':')),
        "trace record keeps every call, and its -e adds tracepoints; choose calls with `trace -i FILE -e NAME`"
    );
    let mut calls = Calls::new(&Selection::default(), true)?;
    // Descriptors may change while a recording is paused.
    calls.session.follows_descriptors = !args.control.is_wanted();
    args.event.push(Calls::events());
    args.calls = Some(calls);
    record::run(&args)
}

/// As in perf, the text goes to standard error, which leaves standard output to the command.
fn destination(args: &Args) -> anyhow::Result<impl Write + Send> {
    match &args.output {
        Some(path) if path == "-" => Ok(output::stdout()?),
        Some(path) => File::create(path).with_context(|| format!("cannot write {}", path.display())),
        None => Ok(io::stderr().as_fd().try_clone_to_owned()?.into()),
    }
}
