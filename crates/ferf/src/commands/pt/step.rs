//! `ferf pt encode -- COMMAND`: a Processor Trace recording, made by stepping the command.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_abi::{ByteOrder, Chunk, printable};
use ferf_binaries::{Binary, Origin};
use ferf_host::{Linux, Stop, machine};
use ferf_perfdata::features::PmuMapping;
use ferf_perfdata::{Features, Output, Writer};
use ferf_stepper::{Event, Options, Recording, Totals};

use crate::commands::record::keeper::Keeper;
use crate::commands::record::{features, output};
use crate::measured;

#[derive(clap::Args, Clone, Debug)]
#[group(id = "stepping", requires = "command")]
#[command(next_help_heading = "With a command")]
pub struct Args {
    /// Trace only inside this function and its callees, and run the rest at full speed
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Choose the packets by the terms of intel_pt, such as noretcomp,cyc,psb_period=0
    #[arg(long, value_name = "TERMS")]
    terms: Option<String>,
    /// Write a trace for each CPU, with context switches, and not one for each thread
    #[arg(long)]
    per_cpu: bool,
    /// Stop after every instruction, for code that rewrites what it is about to execute
    #[arg(long)]
    each_instruction: bool,
}

/// The chosen function's offsets in each file that has been mapped.
struct Function<'a> {
    name: &'a str,
    offsets: HashMap<(Vec<u8>, u64), Vec<u64>>,
}

impl Function<'_> {
    fn entries(&mut self, mmap: &Mmap<'_>) -> Vec<u64> {
        let origin = match mmap.path {
            b"[vdso]" => Origin::Vdso { build_id: None, is_32_bit: false },
            path if path.starts_with(b"/") && !mmap.is_anonymous() => {
                Origin::File { path: OsStr::from_bytes(path).into(), build_id: None, inode: None }
            }
            _ => return Vec::new(),
        };
        let inode = if let FileIdentity::Inode { inode, .. } = mmap.identity { inode } else { 0 };
        let offsets = self.offsets.entry((mmap.path.into(), inode)).or_insert_with(|| {
            let symbols = Binary::new(origin, Arc::default()).symbols_named(self.name);
            symbols.iter().flatten().map(|symbol| symbol.start).collect()
        });
        let inside =
            offsets.iter().filter_map(|offset| offset.checked_sub(mmap.pgoff).filter(|&it| it < mmap.len));
        inside.map(|distance| mmap.start + distance).collect()
    }

    fn is_found(&self) -> bool {
        self.offsets.values().any(|offsets| !offsets.is_empty())
    }
}

pub fn run(args: &Args, command: &[OsString], path: Option<&Path>) -> anyhow::Result<ExitCode> {
    let (host, stop, path) = (Linux::from_environment(), Stop::new()?, path.unwrap_or("perf.data".as_ref()));
    let output = output::choose(path, false)?;
    let (terms, cpus) = (args.terms.as_deref().unwrap_or_default(), machine::online_cpus(&host));
    let mut recording = Recording::new(terms, if args.per_cpu { &cpus } else { &[] })
        .map_err(|cause| anyhow!("--terms: {}", printable(cause.as_bytes())))?;
    let (events, features) = (recording.events().to_vec(), describe(&host, &recording));
    let (mut keeper, mut watcher) = Keeper::with_watcher(true, true)?;
    keeper.expect(&events, true);

    // The file is made only once the command runs, so that a mistyped one costs no earlier recording.
    let mut writer = None;
    let mut write = |chunk: &Chunk| {
        let writer = match &mut writer {
            Some(writer) => writer,
            none => none.insert(
                Writer::create(output, ByteOrder::NATIVE, &events, features.clone(), None)
                    .map_err(io::Error::other)?,
            ),
        };
        keeper.note(chunk.bytes());
        if chunk.trace.is_empty() {
            writer.write(chunk.bytes())
        } else {
            writer.write_trace(chunk.bytes(), &chunk.trace)
        }
    };
    let mut observe = |task, event: Event<'_>| {
        let id = if let Event::Mapped(mmap) = &event { watcher(mmap) } else { None };
        let event = match (event, &id) {
            (Event::Mapped(mmap), Some(id)) => {
                Event::Mapped(Mmap { identity: FileIdentity::BuildId(id), ..mmap })
            }
            _ => event,
        };
        recording.observe(task, event, &mut write)
    };
    let mut function = args.function.as_deref().map(|name| Function { name, offsets: HashMap::new() });
    let mut find = function.as_mut().map(|function| move |mmap: &Mmap<'_>| function.entries(mmap));
    let options =
        Options { function: find.as_mut().map(|find| find as _), steps_each: args.each_instruction };
    stop.catch_signals()?;
    let program = measured::command(command, matches!(output, Output::Stdout)).context("give a command")?;
    let cannot_write = || format!("cannot write {}", path.display());
    let status = match ferf_stepper::run(&host, program, options, &stop, &mut observe) {
        Err(ferf_stepper::Error::Observer(error)) => return Err(error).with_context(cannot_write),
        result => result?,
    };
    let totals = recording.finish(&mut write).with_context(cannot_write)?;
    let size = writer.map(Writer::finish).transpose().with_context(cannot_write)?;
    crate::output::warn(keeper.finish().into_iter().chain(shortfalls(&totals)));
    if let Some(function) = function.filter(|function| !function.is_found()) {
        bail!(
            "no program or library that ran has a function {}, so the trace is empty",
            printable(function.name.as_bytes())
        );
    }
    summarise(path, size.unwrap_or(0), &totals);
    Ok(measured::pass_on(stop.signal().map_or(status, ExitStatus::from_raw)))
}

/// This machine, but for its CPU and PMUs, which had no part in the trace.
fn describe(host: &Linux, recording: &Recording) -> Features {
    let tracer = PmuMapping { kind: recording.events()[0].attr.kind.0, name: ferf_events::pt::PMU.into() };
    Features {
        cpu_description: Some("stepped in software, by ferf pt encode".into()),
        cpu_id: None,
        pmu_mappings: Some(vec![PmuMapping { kind: 1, name: "software".into() }, tracer]),
        hybrid_nodes: None,
        cpu_capabilities: None,
        pmu_capabilities: None,
        ..features::describe(host, None)
    }
}

fn shortfalls(totals: &Totals) -> impl Iterator<Item = String> {
    let kinds = [
        (totals.gaps, "places where a thread could not be followed, each marked as an overflow"),
        (totals.foreign_programs, "32-bit programs, which ran untraced"),
    ];
    kinds.into_iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{what}: {count}"))
}

fn summarise(path: &Path, size: u64, totals: &Totals) {
    let (megabytes, path) = (size as f64 / f64::from(1 << 20), printable(path.as_os_str().as_bytes()));
    let count = totals.instructions;
    let _ = writeln!(
        io::stderr(),
        "[ ferf pt encode: Stepped and wrote {megabytes:.3} MB {path} ({count} instructions) ]"
    );
}
