//! `ferf evlist`: the events in a recording.

use std::io;
use std::process::ExitCode;

use ferf_abi::Source;
use ferf_views::raw::{EventDetail, write_events};

use crate::input::InputArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// Show each event's frequency or period
    #[arg(short = 'F', long)]
    freq: bool,
    /// Show each event's whole attr
    #[arg(short, long)]
    verbose: bool,
    /// Show events in their groups
    #[arg(short, long, conflicts_with_all = ["freq", "verbose"])]
    group: bool,
    /// Show the fields of each tracepoint
    #[arg(long)]
    trace_fields: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let detail = match args {
        Args { group: true, .. } => EventDetail::Group,
        Args { verbose: true, .. } => EventDetail::Attr,
        Args { freq: true, .. } => EventDetail::Rate,
        _ => EventDetail::None,
    };
    let reader = args.input.open()?;
    let (events, features) = (&reader.description().events, &reader.header().features);
    write_events(&mut io::stdout().lock(), events, features, detail, args.trace_fields)?;
    Ok(ExitCode::SUCCESS)
}
