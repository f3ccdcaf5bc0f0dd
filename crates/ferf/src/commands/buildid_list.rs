//! `ferf buildid-list`: the build ids in a recording, or that of one binary.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};

use anyhow::Context;
use ferf_abi::Source;
use ferf_analysis::ordered::{self, Samples};
use ferf_analysis::{Options, Resolver, Visit};
use ferf_perfdata::{Form, Reader};
use ferf_views::raw::BuildIdList;

use crate::input::InputArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// Show only the files that samples or their stacks fell in
    #[arg(short = 'H', long)]
    with_hits: bool,
    /// Show the running kernel's build id
    #[arg(short, long)]
    kernel: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let out = &mut io::stdout().lock();
    let single = if args.kernel {
        Some(
            ferf_binaries::kernel_build_id()
                .context("the running kernel gives no build id in /sys/kernel/notes")?,
        )
    } else {
        ferf_binaries::read_build_id(args.input.path())
    };
    match single {
        Some(id) => writeln!(out, "{}", ferf_binaries::hex(&id))?,
        None => list(&mut args.input.open()?, args.with_hits)?.write(out)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// A header lists the files that were hit, so without such a list we find them ourselves.
fn list(reader: &mut Reader, with_hits: bool) -> anyhow::Result<BuildIdList> {
    let (header, list) = (reader.header(), BuildIdList::new(reader.description()));
    let is_listed = header.form != Form::Pipe && header.features.build_ids.is_some();
    // A hardware trace may have been through any file.
    let is_traced = header.features.auxtrace_index.is_some();
    if is_listed && (is_traced || !with_hits) {
        return Ok(list);
    }
    let found = Mutex::new((list, BTreeSet::new()));
    let lock = || found.lock().unwrap_or_else(PoisonError::into_inner);
    let new_visitor = || {
        let (mut seen, mut frames) = (HashSet::new(), Vec::new());
        move |visit: &Visit<'_, '_>, resolver: &mut Resolver, _: &mut Vec<u8>| {
            let Some(sample) = &visit.sample else { return lock().0.note(&visit.record) };
            frames.push(resolver.instruction(sample));
            resolver.stack(sample, |entry| frames.push(entry.frame));
            for frame in frames.drain(..).map(|id| resolver.frame(id)) {
                if frame.object.as_ref().is_some_and(|object| seen.insert(object.id())) {
                    lock().1.extend(frame.dso_names(None).map(String::from));
                }
            }
        }
    };
    let summary = ordered::run(reader, &Options::default(), Samples::Amended, new_visitor, |_| Ok(()))?;
    if let Some(damage) = summary.damage {
        let _ = writeln!(io::stderr(), "ferf: warning: the recording is read only up to damage {damage}");
    }
    let (mut list, hit) = found.into_inner().unwrap_or_else(PoisonError::into_inner);
    if !is_traced {
        list.retain(&hit);
    }
    Ok(list)
}
