//! `ferf evlist`: the events in a recording.

use std::io;
use std::process::ExitCode;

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
    write_events(&mut io::stdout().lock(), &args.input.open()?, detail, args.trace_fields)?;
    Ok(ExitCode::SUCCESS)
}
