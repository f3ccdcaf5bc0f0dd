//! Records counted by type and by event, as `report --stats` prints them.

use std::collections::{BTreeMap, HashMap};
use std::io;

use ferf_abi::{
    AttrFlags, Damage, EventSet, Malformed, ReadFormat, Record, RecordType, SampleType, Source, misc,
};
use ferf_perfdata::Reader;

use super::for_each_chunk;
use super::notation::record_name;

/// Counts every record, and writes the counts. Returns the damage at which the records ended, if any.
pub fn write_stats(out: &mut dyn io::Write, reader: &mut Reader) -> io::Result<Option<Damage>> {
    reader.show_compressed_records();
    let mut stats = Stats::new(reader);
    let damage = for_each_chunk(reader, |description, chunk| {
        chunk.records(description.order).for_each(|(_, record)| stats.add(&description.events, &record));
        Ok(())
    })?;
    stats.write(out, reader).map(|()| damage)
}

const EVENT_COUNTS: [&str; 3] = ["SAMPLE", "LOST_SAMPLES", "LOST_SAMPLES (BPF)"];
/// Types that we do not know are counted together, after the others.
const UNKNOWN: RecordType = RecordType(u32::MAX);

pub(super) struct Stats {
    by_type: BTreeMap<RecordType, u64>,
    /// In the order of [`EVENT_COUNTS`].
    by_event: Vec<[u64; 3]>,
    /// Samples and losses that belong to no event, or are too short to tell.
    unreadable: u64,
    /// The last value of each counter that samples carry, by id and thread.
    readings: HashMap<(u64, i32), u64>,
}

impl Stats {
    pub fn new(reader: &Reader) -> Self {
        let by_event = vec![[0; 3]; reader.description().events.len()];
        Self { by_type: BTreeMap::new(), by_event, unreadable: 0, readings: HashMap::new() }
    }

    pub fn add(&mut self, events: &EventSet, record: &Record<'_>) {
        *self.by_type.entry(record.kind.name().map_or(UNKNOWN, |_| record.kind)).or_default() += 1;
        let counted = match record.kind {
            RecordType::SAMPLE => self.add_sample(events, record),
            RecordType::LOST_SAMPLES => self.add_losses(events, record),
            _ => Ok(()),
        };
        self.unreadable += u64::from(counted.is_err());
    }

    /// A sample that carries its group's counters is a sample of each one that has moved.
    fn add_sample(&mut self, events: &EventSet, record: &Record<'_>) -> Result<(), Malformed> {
        let index = events.index_of(record)?;
        let attr = &events[index].attr;
        if !(attr.sample_type.contains(SampleType::READ) && attr.read_format.contains(ReadFormat::ID)) {
            self.by_event[index][0] += 1;
            return Ok(());
        }
        let (_, sample) = events.sample(record)?;
        let thread = if attr.flags.contains(AttrFlags::INHERIT) { sample.tid } else { -1 };
        for counter in sample.counters.iter() {
            let member = events.index_of_id(counter.id).ok_or(Malformed::UnknownId)?;
            let previous = self.readings.insert((counter.id, thread), counter.value).unwrap_or(0);
            self.by_event[member][0] += u64::from(counter.value != previous);
        }
        Ok(())
    }

    fn add_losses(&mut self, events: &EventSet, record: &Record<'_>) -> Result<(), Malformed> {
        let kind = if record.misc & misc::LOST_SAMPLES_BPF == 0 { 1 } else { 2 };
        let count = &mut self.by_event[events.index_of(record)?][kind];
        *count = count.saturating_add(record.body().u64()?);
        Ok(())
    }

    pub fn write(&self, out: &mut dyn io::Write, reader: &Reader) -> io::Result<()> {
        let note = match reader.header().features.auxtrace_index {
            Some(_) => " (excludes AUX area (e.g. instruction trace) decoded / synthesized events)",
            None => "",
        };
        let total: u64 = self.by_type.values().sum();
        writeln!(out, "\nAggregated stats:{note}\n{:>20} events: {total:10}", "TOTAL")?;
        for (&kind, &count) in &self.by_type {
            let percent = 100.0 * count as f64 / total as f64;
            writeln!(out, "{:>20} events: {count:10}  ({percent:4.1}%)", record_name(kind))?;
        }
        let events = reader.description().events.iter().zip(&self.by_event);
        for (event, counts) in events.filter(|(_, counts)| **counts != [0; 3]) {
            writeln!(out, "{} stats:", event.name)?;
            for (name, count) in EVENT_COUNTS.iter().zip(counts).filter(|(_, count)| **count != 0) {
                writeln!(out, "{name:>20} events: {count:10}")?;
            }
        }
        if self.unreadable != 0 {
            writeln!(out, "{} records are damaged, or belong to no recorded event", self.unreadable)?;
        }
        Ok(())
    }
}
