//! `report --resctrl`: joins a recording's readings with its samples, by time and by CPU.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, ensure};
use ferf_abi::{Chunk, Source};
use ferf_analysis::{Detail, Dimension, Filter, Names, Naming, Profile};
use ferf_host::cpu_list;
use ferf_perfdata::{Output, Reader, Writer};
use ferf_resctrl::stored::{Reading, Readings};
use ferf_views::notes;
use ferf_views::resctrl::intervals::Intervals;

use super::Args;
use crate::output;
use crate::progress::Progress;

/// The class of a sample in no interval.
const OUTSIDE: u64 = u64::MAX;

pub fn run(args: &Args, mut reader: Reader) -> anyhow::Result<()> {
    // A reading comes after the samples that it covers, so the recording is read twice.
    if reader.reopen().is_none() {
        reader = keep(reader).context("cannot copy the pipe to $TMPDIR; save the recording to a file")?;
    }
    let mut stored = Readings::of(&mut *reader.reopen().context("cannot read the recording a second time")?);
    output::warn(stored.shortfall());
    ensure!(!stored.all.is_empty(), "the recording has no resctrl readings; record with --resctrl");
    let mut options = args.naming.options()?;
    options.filter = args.filter.filter(&reader)?;
    stored.keep_during(&options.filter.times);
    let windows = Windows::new(&stored.all, &options.filter);
    let wanted = stored.all.iter().filter(|reading| windows.lists[&reading.cpus].1);
    let readings = wanted.map(|reading| (reading, windows.class_of(reading))).collect();
    options.classify = Some(Arc::new(move |sample| windows.class(sample.cpu, sample.time)));

    crate::debuginfod::fetch_hot(&reader, &mut options)?;
    let progress = Progress::show(&mut options);
    let detail = Detail { dimensions: vec![Dimension::Class], ..Detail::default() };
    let profile = &Profile::fold(&mut reader, &options, detail)?;
    let names = &Names::new(profile, Naming::default(), &options.filter);
    drop(progress);
    let events = &crate::commands::export::chosen_events(profile, None)?;
    let intervals =
        Intervals { readings, profile, names, events, percent_limit: args.percent_limit.unwrap_or(0.0) };
    output::to_stdout(|out| {
        if args.json { intervals.write_json(out) } else { intervals.write_text(out, args.quiet) }
    })?;
    output::warn(notes::about_input(&profile.summary));
    Ok(())
}

/// Copies a pipe to a file that has no name.
fn keep(mut pipe: Reader) -> anyhow::Result<Reader> {
    let (folder, description) = (tempfile::tempdir()?, pipe.description().clone());
    let (path, features) = (folder.path().join("perf.data"), pipe.header().features.clone());
    let mut writer =
        Writer::create(Output::File(&path), description.order, &description.events, features, None)?;
    let mut chunk = Chunk::default();
    while pipe.fill(&mut chunk).map_err(|damage| output::warn_of_damage(Some(damage))) == Ok(true) {
        writer.write(chunk.bytes())?;
    }
    writer.finish()?;
    Ok(Reader::open(&path)?)
}

/// Numbers each pair of an interval and a cache.
struct Windows {
    /// Each interval's end and beginning, in order.
    intervals: Vec<(u64, u64)>,
    /// The number of each distinct list of CPUs that has samples, and whether the filter wants any of them.
    lists: BTreeMap<String, (Option<u64>, bool)>,
    /// The list that each CPU's samples count for.
    homes: BTreeMap<u32, u64>,
}

impl Windows {
    fn new(readings: &[Reading], filter: &Filter) -> Self {
        let intervals: BTreeSet<_> = readings.iter().map(|reading| (reading.end, reading.begin)).collect();
        let mut this = Self {
            intervals: intervals.into_iter().collect(),
            lists: BTreeMap::new(),
            homes: BTreeMap::new(),
        };
        // Caches come first. A package shares a cache's samples only if they have the same CPUs.
        for Reading { cpus: text, .. } in readings {
            if !this.lists.contains_key(text) {
                let (cpus, number) = (cpu_list::parse(text).unwrap_or_default(), this.lists.len() as u64);
                let is_apart = cpus.is_empty() || cpus.iter().any(|cpu| this.homes.contains_key(cpu));
                this.homes.extend(cpus.iter().filter(|_| !is_apart).map(|&cpu| (cpu, number)));
                let is_wanted =
                    filter.cpus.is_empty() || cpus.iter().any(|&cpu| filter.wants_cpu(cpu as i32));
                this.lists.insert(text.clone(), ((!is_apart).then_some(number), is_wanted));
            }
        }
        this
    }

    fn number(&self, interval: usize, list: u64) -> u64 {
        interval as u64 * self.lists.len() as u64 + list
    }

    fn class(&self, cpu: i32, time: u64) -> u64 {
        let interval = self.intervals.partition_point(|&(end, _)| end <= time);
        let is_inside = self.intervals.get(interval).is_some_and(|&(_, begin)| begin <= time);
        self.homes
            .get(&(cpu as u32))
            .filter(|_| is_inside)
            .map_or(OUTSIDE, |&list| self.number(interval, list))
    }

    fn class_of(&self, reading: &Reading) -> Option<u64> {
        let interval = self.intervals.partition_point(|&other| other < (reading.end, reading.begin));
        self.lists[&reading.cpus].0.map(|list| self.number(interval, list))
    }
}
