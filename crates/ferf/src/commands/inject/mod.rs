//! `ferf inject`: copies a recording through stages that add to it.

mod build_ids;
mod dumps;
mod itrace;
mod jit;
mod sink;
mod stage;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use ferf_abi::{Chunk, Source};

use self::build_ids::BuildIds;
use self::itrace::Decoded;
use self::jit::Jit;
use self::sink::Sink;
use self::stage::Failure;
use super::record::output::choose;
use crate::input::InputArgs;
use crate::itrace::{EVERYTHING, ItraceArgs, Usage};
use crate::output;

pub const EXAMPLES: &str = "Examples:
  ferf inject -b -i perf.data -o ids.data      add the build ids of the sampled files
  ferf inject --jit -i perf.data -o jit.data   let perf name and annotate generated code
  ferf inject --itrace=i100usl --strip -i perf.data -o samples.data   turn a trace into samples
  perf record -o - ./server | ferf inject -b -o perf.data";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// Write here; "-" is standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// Add the build ids of the files that samples or their stacks fell in; from a pipe, of all mapped files
    #[arg(short, long)]
    build_ids: bool,
    /// Add the build ids of all mapped files
    #[arg(long)]
    buildid_all: bool,
    /// Write each function of each jitdump as jitted-PID-INDEX.so, and add its mapping
    #[arg(short, long)]
    jit: bool,
    /// With --itrace, leave out the recording's own samples
    #[arg(long, requires = "itrace")]
    strip: bool,
    #[command(flatten)]
    itrace: ItraceArgs,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let destination = choose(&args.output, false)?;
    let mut reader = args.input.open()?;
    let tracer = args.itrace.is_given().then(|| args.itrace.tracer(&mut reader, Usage::of(EVERYTHING)));
    let tracer = tracer.transpose()?.flatten();
    anyhow::ensure!(tracer.is_some() || !args.strip, "--strip would leave no samples");
    let (mut header, failure) = (reader.header().clone(), Failure::default());
    let unknown = |feature| format!("warning: feature {feature} is newer than ferf, and is not copied");
    output::warn(header.unknown_features().map(unknown));

    // Stages are made first, since only the recording itself can be read twice.
    let beside =
        std::path::absolute(if args.output.starts_with("/dev") { "-".as_ref() } else { &*args.output })?;
    let jit = args.jit.then(|| Jit::new(&reader, beside.with_file_name(""))).transpose()?;
    let wants_ids = args.build_ids || args.buildid_all;
    let build_ids =
        wants_ids.then(|| BuildIds::new(&reader, args.buildid_all || tracer.is_some())).transpose()?;
    let source: Box<dyn Source> = if let Some(tracer) = tracer {
        header.features.auxtrace_index = None;
        Box::new(Decoded::start(reader, tracer, args.strip)?)
    } else {
        reader.deliver_traces();
        Box::new(reader)
    };
    let source = stage::after(source, jit, &failure);
    let mut source = stage::after(source, build_ids, &failure);

    let cannot_write = || format!("cannot write {}", args.output.display());
    let mut sink = Sink::create(destination, header, source.description()).with_context(cannot_write)?;
    let mut chunk = Chunk::default();
    let damage = loop {
        match source.fill(&mut chunk) {
            Ok(true) => sink.write(&chunk).with_context(cannot_write)?,
            end => break end.err(),
        }
    };
    failure.check()?;
    sink.finish().with_context(cannot_write)?;
    output::warn_of_damage(damage);
    Ok(ExitCode::SUCCESS)
}
