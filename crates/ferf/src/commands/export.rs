//! `ferf export`: a recording's stacks in a form that other tools read.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ferf_abi::Source;
use ferf_analysis::{Detail, Dimension, Names, Naming, Options, Profile};
use ferf_views::folded::{self, Stacks, Unit};
use ferf_views::{flame_graph, notes};

use crate::input::InputArgs;
use crate::output;
use crate::progress::Progress;
use crate::selection::{FilterArgs, NamingArgs};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// One line for each distinct stack
    Folded,
    /// A flame graph
    Svg,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum WeightArg {
    /// The number of samples
    Samples,
    /// The events that they stand for, such as cycles or nanoseconds
    Period,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferf export --format svg -i perf.data -o flamegraph.svg")]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// What to write [default: by the output's extension]
    #[arg(long)]
    format: Option<Format>,
    /// Where to write it, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// The event to show [default: the first that has samples]
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,
    /// What to count [default: samples if all have the same period, and else the period]
    #[arg(long)]
    weight: Option<WeightArg>,
    /// The flame graph's title
    #[arg(long, default_value = "Flame Graph")]
    title: String,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    naming: NamingArgs,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let format = args
        .format
        .or_else(|| format_of(&args.output))
        .context("say what to write with --format folded or --format svg")?;
    let is_input = args
        .input
        .path()
        .canonicalize()
        .is_ok_and(|input| args.output.canonicalize().is_ok_and(|output| input == output));
    ensure!(!is_input, "{} is the recording itself; give -o another name", args.output.display());
    let mut reader = args.input.open()?;
    let mut options = args.naming.options()?;
    options.filter = args.filter.filter(&reader)?;
    let (profile, names) = fold_stacks(&mut reader, options, args.naming.inlines())?;
    output::warn(notes::about_input(&profile.summary));

    let events = chosen_events(&profile, args.event.as_deref())?;
    let passing = names.wanted_totals(&profile);
    let has_samples = events.iter().any(|&event| passing[event].samples > 0);
    ensure!(has_samples || format == Format::Folded, "{}", super::report::no_samples(&profile));
    let unit = match args.weight {
        Some(WeightArg::Samples) => Unit::Samples,
        Some(WeightArg::Period) => Unit::Period,
        None => Unit::truest(&profile, &events),
    };
    let stacks = Stacks { profile: &profile, names: &names, events: &events, unit };
    output::to_path(&args.output, |out| match format {
        Format::Folded => folded::write(out, stacks),
        Format::Svg => flame_graph::write(out, stacks, &args.title),
    })?;
    output::warn(notes::about_profile(&profile, &names));
    super::leave_to_exit((profile, names));
    Ok(ExitCode::SUCCESS)
}

fn format_of(path: &Path) -> Option<Format> {
    clap::ValueEnum::from_str(path.extension()?.to_str()?, true).ok()
}

/// Sums a recording's stacks by thread name, and names them.
pub fn fold_stacks(
    source: &mut dyn Source,
    mut options: Options,
    inlines: bool,
) -> anyhow::Result<(Profile, Names)> {
    crate::debuginfod::fetch_hot(source, &mut options)?;
    let _progress = Progress::show(&mut options);
    let profile = Profile::fold(
        source,
        &options,
        Detail { dimensions: vec![Dimension::Comm], stacks: true, ..Detail::default() },
    )?;
    let names = Names::new(&profile, Naming { inlines, ..Naming::default() }, &options.filter);
    Ok((profile, names))
}

/// The named event; or the first with samples, along with the same event on other kinds of core.
pub fn chosen_events(profile: &Profile, name: Option<&str>) -> anyhow::Result<Vec<usize>> {
    let events = &profile.description.events;
    let names = |chosen: &mut dyn Iterator<Item = usize>| {
        chosen.map(|event| ferf_abi::printable(events[event].name.as_bytes())).collect::<Vec<_>>().join(", ")
    };
    if let Some(name) = name {
        let is_named = |&event: &usize| events[event].name == name || events[event].shared_name() == name;
        let chosen: Vec<usize> = (0..events.len()).filter(is_named).collect();
        ensure!(
            !chosen.is_empty(),
            "the recording has no event '{name}'; it has {}",
            names(&mut (0..events.len()))
        );
        return Ok(chosen);
    }
    let sampled = || (0..events.len()).filter(|&event| profile.totals[event].samples > 0);
    let Some(first) = sampled().next() else { return Ok(Vec::new()) };
    let (chosen, others): (Vec<usize>, Vec<usize>) =
        sampled().partition(|&event| event == first || events[event].is_copy_of(&events[first]));
    if !others.is_empty() {
        let (shown, others) = (names(&mut chosen.iter().copied()), names(&mut others.into_iter()));
        output::warn([format!(
            "The stacks are those of {shown}; `ferf export --event NAME` shows {others}."
        )]);
    }
    Ok(chosen)
}
