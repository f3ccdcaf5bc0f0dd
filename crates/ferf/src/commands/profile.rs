//! `ferf profile`: record, then show the hottest functions and draw a flame graph.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ferf_analysis::Options;
use ferf_perfdata::Reader;
use ferf_views::folded::{Stacks, Unit};
use ferf_views::{flame_graph, hottest, notes};

use super::{export, record};
use crate::output;

#[derive(clap::Args)]
#[group(id = "profile")]
#[command(after_help = "Example:\n  ferf profile -- cargo build")]
pub struct Args {
    /// Where to write the flame graph
    #[arg(long, value_name = "FILE", default_value = "flamegraph.svg")]
    svg: PathBuf,
    /// How many functions to list
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    /// Leave out threads that only waited
    #[arg(long, requires = "wall")]
    hide_parked: bool,
    #[command(flatten)]
    record: record::Args,
}

pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    ensure!(
        args.record.output.as_deref() != Some(Path::new("-")),
        "profile reads its recording back, so -o must name a file"
    );
    ensure!(
        args.record.retention.switch_output.is_none(),
        "profile shows one file; use --switch-output with record"
    );
    let recording = args.record.output.as_deref().unwrap_or(Path::new("perf.data"));
    ensure!(
        std::path::absolute(&args.svg)? != std::path::absolute(recording)?,
        "the flame graph would replace the recording; give --svg another name"
    );
    args.record.wants_stacks = true;
    let recorded = record::record(&args.record, Path::new("perf.data"))?;
    if let Some(code @ 1..) = recorded.status.code() {
        output::warn([format!("the command failed with status {code}")]);
    }
    let mut reader = Reader::open(&recorded.path)
        .with_context(|| format!("cannot read {} back", recorded.path.display()))?;
    let mut options = Options::default();
    if args.hide_parked {
        options.filter.hidden_tids = crate::selection::parked_threads(&reader)?;
    }
    let (profile, names) = export::fold_stacks(&mut reader, options, true)?;
    let events = export::chosen_events(&profile, None)?;
    if events.is_empty() {
        output::warn([
            "No samples were taken, so there is nothing to show; profile a command that computes for longer."
                .into(),
        ]);
        return Ok(recorded.pass_on_status());
    }
    let stacks =
        Stacks { profile: &profile, names: &names, events: &events, unit: Unit::truest(&profile, &events) };
    let words: Vec<_> = args.record.command.iter().map(|word| word.to_string_lossy()).collect();
    let title = if words.is_empty() { "Flame Graph".into() } else { words.join(" ") };
    // The table is worth having even if the graph cannot be written.
    let drawn = output::to_path(&args.svg, |out| flame_graph::write(out, stacks, &title));
    let columns = rustix::termios::tcgetwinsize(std::io::stdout())
        .ok()
        .map(|size| usize::from(size.ws_col))
        .filter(|&columns| columns > 0);
    output::to_stdout(|out| {
        hottest::write(out, stacks, args.top, columns)?;
        notes::about_profile(&profile, &names).iter().try_for_each(|note| writeln!(out, "{note}"))?;
        if drawn.is_ok() {
            writeln!(out, "Flame graph: {}", args.svg.display())?;
        }
        let path = recorded.path.display();
        let input = if recorded.path == *"perf.data" { String::new() } else { format!(" -i {path}") };
        writeln!(out, "Recording: {path} ({}); see more with `ferf report{input}`", recorded.counts())
    })?;
    drawn?;
    super::leave_to_exit((profile, names));
    Ok(recorded.pass_on_status())
}
