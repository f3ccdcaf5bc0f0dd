//! Each record in hex and decoded, as `-D` prints it.

use std::io;
use std::sync::mpsc::{Sender, channel};

use ferf_abi::auxtrace::PtInfo;
use ferf_abi::{
    Attr, AttrFlags, Chunk, Counters, Damage, Description, Malformed, ReadFormat, Record, RecordType,
    SampleId, SampleType, Sideband, Source, misc,
};
use ferf_analysis::ordered::{self, Samples};
use ferf_analysis::{Error, Options, Resolver, Visit};
use ferf_perfdata::{Feature, Form, Header, Reader};

use super::attr::Names;
use super::notation::{Hex, hex_digits, record_name};
use super::stats::Stats;
use super::{header, sample, sideband, tool_records};

/// Stands where a piece of trace is listed, whose text may be too large to hold. No UTF-8 has this byte.
const TRACE_MARK: u8 = 0xff;

/// What the dump of any record needs to know about its recording.
pub(super) struct Dump {
    pub(super) description: Description,
    pub(super) header: Header,
    names: Names,
    path: String,
    /// The fields that any event records.
    fields: SampleType,
}

impl Dump {
    /// `path` is shown with each record's offset.
    fn new(reader: &Reader, path: &str) -> Self {
        let (description, header) = (reader.description().clone(), reader.header().clone());
        Self {
            names: Names::new(&header.features),
            path: if header.form == Form::Pipe { "pipe" } else { path }.into(),
            fields: description.events.iter().map(|event| event.attr.sample_type).collect(),
            description,
            header,
        }
    }
}

/// A reader that counts the records which it yields.
struct Counted<'a> {
    reader: &'a mut Reader,
    stats: Stats,
    /// The pieces of trace whose records have yet to be written, if it is Intel's.
    traces: Sender<Vec<u8>>,
    is_intel: bool,
}

impl Source for Counted<'_> {
    fn description(&self) -> &Description {
        self.reader.description()
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        let has_records = self.reader.fill(chunk)?;
        let Description { events, order, .. } = self.reader.description();
        let mut trace = std::mem::take(&mut chunk.trace);
        for (_, record) in chunk.records(*order).filter(|_| has_records) {
            self.stats.add(events, &record);
            match record.kind {
                RecordType::AUXTRACE_INFO => self.is_intel = matches!(PtInfo::parse(&record), Ok(Some(_))),
                RecordType::AUXTRACE if self.is_intel => _ = self.traces.send(std::mem::take(&mut trace)),
                _ => {}
            }
        }
        Ok(has_records)
    }

    fn reopen(&self) -> Option<Box<dyn Source>> {
        self.reader.reopen()
    }
}

/// Dumps every record in time order; then, if asked, their counts.
///
/// Returns the damage at which the records ended, if any.
pub fn write_dump(
    out: &mut (dyn io::Write + Send),
    reader: &mut Reader,
    path: &str,
    with_stats: bool,
) -> Result<Option<Damage>, Error> {
    reader.show_compressed_records();
    reader.deliver_traces();
    let (dump, (traces, waiting)) = (Dump::new(reader, path), channel());
    let mut counted = Counted { stats: Stats::new(reader), reader, traces, is_intel: false };
    let format = |visit: &Visit<'_, '_>, resolver: &mut Resolver, text: &mut Vec<u8>| {
        if !matches!(visit.record.kind, RecordType::COMPRESSED | RecordType::COMPRESSED2) {
            write_record_dump(text, &dump, visit.offset, &visit.record);
        }
        text.extend((visit.record.kind == RecordType::AUXTRACE).then_some(TRACE_MARK));
        if let Some(context) = &visit.sample {
            let instruction = resolver.instruction(context);
            let frame = resolver.frame(instruction);
            let [path, _] = frame.dso_names(None);
            let dso = if frame.object.is_some() { &path } else { "<not found>" };
            put!(text, " ... thread: {}:{}\n ...... dso: {dso}\n", context.task.comm(), context.task.tid);
        }
    };
    let listing = &mut *out;
    let write = move |text: &[u8]| {
        let mut done = 0;
        for mark in memchr::memchr_iter(TRACE_MARK, text) {
            listing.write_all(&text[std::mem::replace(&mut done, mark + 1)..mark])?;
            if let Ok(trace) = waiting.try_recv() {
                super::trace::write_packets(&trace, |text| listing.write_all(text))?;
            }
        }
        listing.write_all(&text[done..])
    };
    let summary = ordered::run(&mut counted, &Options::default(), Samples::AsRecorded, || format, write)?;
    if with_stats {
        counted.stats.write(out, counted.reader)?;
    }
    Ok(summary.damage)
}

/// Appends one record: its place, its bytes, and its fields.
fn write_record_dump(out: &mut Vec<u8>, dump: &Dump, offset: u64, record: &Record<'_>) {
    // perf counts from the end of a pipe's 16-byte header.
    let offset = if dump.header.form == Form::Pipe { offset.saturating_sub(16) } else { offset };
    let (offset, size) = (Hex(offset), record.bytes.len());
    put!(out, "\n{offset}@{} [{size:#x}]: event: {}\n", dump.path, record.kind.0);
    put!(out, ".\n. ... raw event: size {size} bytes\n");
    write_hex(out, record.bytes);
    out.push(b'\n');

    let events = &dump.description.events;
    let title = |out: &mut Vec<u8>, cpu_and_time: Option<(i32, u64)>| {
        write_cpu_and_time(out, dump.fields, cpu_and_time);
        put!(out, "{offset} [{size:#x}]: PERF_RECORD_{}", record_name(record.kind));
    };
    let has_trailers =
        events.first().is_some_and(|event| event.attr.flags.contains(AttrFlags::SAMPLE_ID_ALL));
    let written = if record.kind == RecordType::SAMPLE {
        let sample = events.sample(record);
        title(out, sample.as_ref().ok().map(|(_, sample)| (sample.cpu, sample.time)));
        sample.map(|(index, sample)| sample::write_sample(out, dump, record, &events[index].attr, &sample))
    } else if record.kind.is_kernel() {
        let trailer = events.sample_id(record);
        title(out, trailer.ok().filter(|_| has_trailers).map(|(_, id)| (id.cpu, id.time)));
        write_kernel_details(out, dump, record, trailer)
    } else {
        title(out, has_trailers.then_some((0, 0)));
        write_tool_details(out, dump, record)
    };
    sideband::end_line(out, written);
}

fn write_cpu_and_time(out: &mut Vec<u8>, fields: SampleType, cpu_and_time: Option<(i32, u64)>) {
    let Some((cpu, time)) = cpu_and_time else { return put!(out, "-1 -1 ") };
    if fields.contains(SampleType::CPU) {
        put!(out, "{} ", cpu as u32);
    }
    if fields.contains(SampleType::TIME) {
        put!(out, "{time} ");
    }
}

fn write_hex(out: &mut Vec<u8>, bytes: &[u8]) {
    const BLANK: [u8; 76] = *b".  0000:                                                                   \n";
    out.reserve(bytes.len().div_ceil(16) * BLANK.len());
    for (index, row) in bytes.chunks(16).enumerate() {
        let mut line = BLANK;
        line[3..7].copy_from_slice((index as u16 * 16).to_be_bytes().map(hex_digits).as_flattened());
        for (column, &byte) in row.iter().enumerate() {
            line[10 + 3 * column..][..2].copy_from_slice(&hex_digits(byte));
            line[59 + column] = if (b' '..=b'~').contains(&byte) { byte } else { b'.' };
        }
        out.extend_from_slice(&line);
    }
}

/// A few records have more to say here than in `script`.
fn write_kernel_details(
    out: &mut Vec<u8>,
    dump: &Dump,
    record: &Record<'_>,
    trailer: Result<(usize, SampleId), Malformed>,
) -> Result<(), Malformed> {
    match Sideband::parse(record)? {
        Some(Sideband::Lost { id, lost }) => put!(out, ": id:{id}: lost:{lost}"),
        Some(Sideband::LostSamples { lost }) => {
            let origin = if record.misc & misc::LOST_SAMPLES_BPF != 0 { " (BPF)" } else { "" };
            put!(out, ": id:{}: lost samples :{lost}{origin}", trailer?.1.id);
        }
        Some(Sideband::Throttle { .. }) => put!(out, ": unhandled!"),
        Some(Sideband::CallchainDeferred { cookie, callchain }) => {
            let (_, id) = trailer?;
            put!(out, "(IP, {:#x}): {}/{}: {}\n", record.misc, id.pid, id.tid, Hex(cookie));
            sample::write_chain(out, callchain);
        }
        None if record.kind == RecordType::READ => {
            let (event, mut r) = (&dump.description.events[trailer?.0], record.body());
            let (pid, tid, format) = (r.i32()?, r.i32()?, event.attr.read_format);
            let counters = Counters::parse(&mut r, format)?;
            let first = counters.iter().next().unwrap_or_default();
            put!(out, ": {pid} {tid} {} {}\n", event.name, first.value);
            let extras = [
                ("time enabled", counters.time_enabled()),
                ("time running", counters.time_running()),
                ("id", format.contains(ReadFormat::ID).then_some(first.id)),
                ("lost", format.contains(ReadFormat::LOST).then_some(first.lost)),
            ];
            for (name, value) in extras {
                value.inspect(|value| put!(out, "... {name:12} : {value}\n"));
            }
        }
        _ => sideband::write_details(out, record)?,
    }
    Ok(())
}

fn write_tool_details(out: &mut Vec<u8>, dump: &Dump, record: &Record<'_>) -> Result<(), Malformed> {
    let mut body = record.body();
    match record.kind {
        RecordType::HEADER_ATTR => dump.names.write_attr(out, &Attr::parse(body.rest(), record.order)?),
        RecordType::HEADER_FEATURE => {
            let feature = Feature(body.u64()? as u32);
            if !body.rest().is_empty() {
                put!(out, ", ");
                header::write_feature(out, feature, &dump.header, &dump.description.events, &dump.names);
            }
        }
        _ => tool_records::write_details(out, record)?,
    }
    Ok(())
}
