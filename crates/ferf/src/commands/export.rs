//! `ferf export`: a recording's stacks in a form that other tools read.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ferf_abi::{Event, SampleType, Source};
use ferf_analysis::{Detail, Dimension, Names, Naming, Options, Profile};
use ferf_resctrl::stored::Tap;
use ferf_views::folded::{self, Stacks, Unit};
use ferf_views::{flame_graph, notes, perfetto};

use crate::input::InputArgs;
use crate::itrace::{ItraceArgs, Usage};
use crate::output;
use crate::progress::Progress;
use crate::selection::{FilterArgs, NamingArgs};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// One line for each distinct stack
    Folded,
    /// A flame graph
    Svg,
    /// A timeline for ui.perfetto.dev
    #[value(aliases = ["pftrace", "perfetto-trace"])]
    Perfetto,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum WeightArg {
    /// The number of samples
    Samples,
    /// The events that they stand for, such as cycles or nanoseconds
    Period,
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ferf export --format svg -i perf.data -o flamegraph.svg\n  ferf export -o timeline.pftrace"
)]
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
    /// The flame graph's title [default: Flame Graph]
    #[arg(long)]
    title: Option<String>,
    #[command(flatten)]
    itrace: ItraceArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    naming: NamingArgs,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let format = args
        .format
        .or_else(|| format_of(&args.output))
        .context("say what to write with --format folded, --format svg or --format perfetto")?;
    let is_input = args
        .input
        .path()
        .canonicalize()
        .is_ok_and(|input| args.output.canonicalize().is_ok_and(|output| input == output));
    ensure!(!is_input, "{} is the recording itself; give -o another name", args.output.display());
    let mut reader = args.input.open()?;
    let mut options = args.naming.options()?;
    let letters = if format == Format::Perfetto { "be" } else { "i100ig1024" };
    options.tracer = args.itrace.tracer(&mut reader, Usage::of(letters))?;
    options.filter = args.filter.filter(&reader)?;
    if format == Format::Perfetto {
        return write_timeline(args, &mut reader, options);
    }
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
        Format::Svg => flame_graph::write(out, stacks, args.title.as_deref().unwrap_or("Flame Graph")),
        _ => folded::write(out, stacks),
    })?;
    output::warn(notes::about_profile(&profile, &names));
    super::leave_to_exit((profile, names));
    Ok(ExitCode::SUCCESS)
}

fn write_timeline(args: &Args, source: &mut dyn Source, mut options: Options) -> anyhow::Result<ExitCode> {
    ensure!(args.weight.is_none() && args.title.is_none(), "a timeline has no --weight and no --title");
    let is_terminal = args.output == Path::new("-") && io::stdout().is_terminal();
    ensure!(!is_terminal, "a Perfetto trace is not text; name a file with -o, such as trace.pftrace");
    let all = &source.description().events;
    let events = match args.event.as_deref() {
        Some(name) => named_events(all, name)?,
        None => match options.tracer.as_ref().and_then(|tracer| tracer.main_event()) {
            Some(event) => vec![event],
            None => with_copies(all, (0..all.len()).filter(|&event| !all[event].attr.is_dummy()).collect()),
        },
    };
    let shows_calls =
        options.tracer.as_ref().and_then(|tracer| tracer.branch_event()).is_some_and(|it| events == [it]);
    ensure!(
        !(shows_calls && options.filter.limits_code()),
        "calls would not nest under --dsos or --symbols; leave them out"
    );
    let is_timed = |&event: &usize| all[event].attr.sample_type.contains(SampleType::TIME) || shows_calls;
    ensure!(events.iter().all(is_timed), "the samples have no times; record with -T for a timeline");
    crate::debuginfod::fetch_hot(source, &mut options)?;
    let progress = Progress::show(&mut options);
    let (mut outcome, mut tap) = (Default::default(), Tap { source, readings: Default::default() });
    output::to_path(&args.output, |out| {
        let mut writer = perfetto::Writer::new(out)?;
        let written = perfetto::timeline(&mut writer, &mut tap, &options, &events, args.naming.inlines());
        outcome = written.map_err(io::Error::other)?;
        tap.readings.keep_during(&options.filter.times);
        ferf_views::resctrl::tracks::write(&mut writer, &tap.readings.series())
    })?;
    drop(progress);
    output::warn(tap.readings.shortfall());
    let (samples, summary) = outcome;
    output::warn(notes::about_input(&summary));
    output::warn(
        (samples == 0).then(|| "The timeline has no samples; check --event and the filters.".into()),
    );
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
    let sampled = (0..events.len()).filter(|&event| profile.totals[event].samples > 0);
    name.map_or_else(|| Ok(with_copies(events, sampled.collect())), |name| named_events(events, name))
}

fn names_of(events: &[Event], chosen: impl IntoIterator<Item = usize>) -> String {
    let names = chosen.into_iter().map(|event| ferf_abi::printable(events[event].name.as_bytes()));
    names.collect::<Vec<_>>().join(", ")
}

fn named_events(events: &[Event], name: &str) -> anyhow::Result<Vec<usize>> {
    let is_named = |&event: &usize| events[event].name == name || events[event].shared_name() == name;
    let chosen: Vec<usize> = (0..events.len()).filter(is_named).collect();
    let all = names_of(events, 0..events.len());
    ensure!(!chosen.is_empty(), "the recording has no event '{name}'; it has {all}");
    Ok(chosen)
}

/// The first of the candidates, along with the same event on other kinds of core.
fn with_copies(events: &[Event], candidates: Vec<usize>) -> Vec<usize> {
    let Some(&first) = candidates.first() else { return candidates };
    let (chosen, others): (Vec<usize>, Vec<usize>) =
        candidates.iter().partition(|&&event| event == first || events[event].is_copy_of(&events[first]));
    if !others.is_empty() {
        let (shown, others) = (names_of(events, chosen.iter().copied()), names_of(events, others));
        output::warn([format!(
            "The stacks are those of {shown}; `ferf export --event NAME` shows {others}."
        )]);
    }
    chosen
}
