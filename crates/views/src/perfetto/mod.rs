//! Traces for [Perfetto](https://perfetto.dev): a streaming [`Writer`], and a recording as a [`timeline`].

mod calls;
mod messages;
mod timeline;

use std::io::{self, Write};

use foldhash::HashMap;

use self::messages::{
    COUNTER, CounterDescriptor, EventName, INCREMENTAL_STATE_CLEARED, INSTANT, InternedData,
    NEEDS_INCREMENTAL_STATE, PACKET_TAG, ProcessDescriptor, SLICE_BEGIN, SLICE_END, ThreadDescriptor,
    TracePacket, TrackDescriptor, TrackEvent,
};
pub use self::timeline::timeline;

/// A row of the timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Track(u64);

/// The name of slices or instants, which the trace holds once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name(u64);

/// A row of values.
#[derive(Debug)]
pub struct Counter {
    values: Track,
    /// The row that marks where there are no values. It is described at the first gap.
    gaps: Option<Track>,
    gaps_name: String,
    parent: Option<Track>,
}

/// Writes a trace. Times are nanoseconds, and must not go back within one track.
pub struct Writer<'a> {
    out: &'a mut (dyn Write + Send),
    buffer: Vec<u8>,
    names: HashMap<Box<str>, Name>,
    /// Names that the next packet brings.
    new_names: Vec<EventName>,
    tasks: HashMap<(i32, Option<i32>), Track>,
    tracks: u64,
}

impl<'a> Writer<'a> {
    /// Starts a trace.
    pub fn new(out: &'a mut (dyn Write + Send)) -> io::Result<Self> {
        let (names, tasks) = Default::default();
        let mut writer = Self { out, buffer: Vec::new(), names, new_names: Vec::new(), tasks, tracks: 0 };
        writer.packet(TracePacket { sequence_flags: INCREMENTAL_STATE_CLEARED, ..TracePacket::default() })?;
        Ok(writer)
    }

    /// Interns a name.
    pub fn name(&mut self, text: &str) -> Name {
        self.names.get(text).copied().unwrap_or_else(|| {
            let name = Name(self.names.len() as u64 + 1);
            self.names.insert(text.into(), name);
            self.new_names.push(EventName { iid: name.0, name: text.into() });
            name
        })
    }

    /// A thread's track, under its process's. A later call renames it, and the process with its first thread.
    pub fn thread(&mut self, pid: i32, tid: i32, name: &str) -> io::Result<Track> {
        if pid == tid || !self.tasks.contains_key(&(pid, None)) {
            let process = Some(ProcessDescriptor { pid: Some(pid), process_name: name.into() });
            let track = self.task((pid, None));
            self.describe(track, TrackDescriptor { process, ..TrackDescriptor::default() })?;
        }
        let thread =
            Some(ThreadDescriptor { pid: Some(pid), tid: Some(tid.into()), thread_name: name.into() });
        let track = self.task((pid, Some(tid)));
        self.describe(track, TrackDescriptor { thread, ..TrackDescriptor::default() })
    }

    /// A new track for slices, or for other tracks to be under.
    pub fn track(&mut self, name: &str, parent: Option<Track>) -> io::Result<Track> {
        self.named_track(name, parent, None)
    }

    /// A new row of values, whose unit is such as "bytes".
    pub fn counter(&mut self, name: &str, unit: &str, parent: Option<Track>) -> io::Result<Counter> {
        let values = self.named_track(name, parent, Some(CounterDescriptor { unit_name: unit.into() }))?;
        Ok(Counter { values, gaps: None, gaps_name: format!("{name}: gaps"), parent })
    }

    /// Opens a slice inside those that are open.
    pub fn begin(&mut self, track: Track, time: u64, name: Name) -> io::Result<()> {
        self.event(track, time, SLICE_BEGIN, Some(name), None)
    }

    /// Closes the innermost open slice.
    pub fn end(&mut self, track: Track, time: u64) -> io::Result<()> {
        self.event(track, time, SLICE_END, None, None)
    }

    /// Marks a moment.
    pub fn instant(&mut self, track: Track, time: u64, name: Name) -> io::Result<()> {
        self.event(track, time, INSTANT, Some(name), None)
    }

    /// Gives a counter a value, which is drawn until its next.
    pub fn value(&mut self, counter: &Counter, time: u64, value: f64) -> io::Result<()> {
        self.event(counter.values, time, COUNTER, None, Some(value))
    }

    /// Marks a stretch in which a counter is unknown. Its value is NaN, which Perfetto reads as NULL but
    /// draws on the baseline, so a slice on a row beside the counter gives the reason.
    pub fn gap(&mut self, counter: &mut Counter, times: std::ops::Range<u64>, why: &str) -> io::Result<()> {
        let track = counter.gaps.map_or_else(|| self.track(&counter.gaps_name, counter.parent), Ok)?;
        counter.gaps = Some(track);
        self.value(counter, times.start, f64::NAN)?;
        let name = self.name(why);
        self.begin(track, times.start, name)?;
        self.end(track, times.end)
    }

    fn task(&mut self, key: (i32, Option<i32>)) -> Track {
        *self.tasks.entry(key).or_insert_with(|| {
            self.tracks += 1;
            Track(self.tracks)
        })
    }

    fn named_track(
        &mut self,
        name: &str,
        parent: Option<Track>,
        counter: Option<CounterDescriptor>,
    ) -> io::Result<Track> {
        self.tracks += 1;
        let (name, parent_uuid) = (name.into(), parent.map(|parent| parent.0));
        self.describe(
            Track(self.tracks),
            TrackDescriptor { name, parent_uuid, counter, ..Default::default() },
        )
    }

    fn describe(&mut self, track: Track, descriptor: TrackDescriptor) -> io::Result<Track> {
        let track_descriptor = Some(Box::new(TrackDescriptor { uuid: track.0, ..descriptor }));
        self.packet(TracePacket { track_descriptor, ..TracePacket::default() }).map(|()| track)
    }

    fn event(
        &mut self,
        track: Track,
        time: u64,
        kind: i32,
        name: Option<Name>,
        double_counter_value: Option<f64>,
    ) -> io::Result<()> {
        let name_iid = name.map(|name| name.0);
        let event_names = std::mem::take(&mut self.new_names);
        self.packet(TracePacket {
            timestamp: Some(time),
            track_event: Some(TrackEvent { kind, name_iid, track_uuid: track.0, double_counter_value }),
            interned_data: (!event_names.is_empty()).then_some(InternedData { event_names }),
            sequence_flags: NEEDS_INCREMENTAL_STATE,
            ..TracePacket::default()
        })
    }

    fn packet(&mut self, packet: TracePacket) -> io::Result<()> {
        self.buffer.clear();
        let packet = TracePacket { trusted_packet_sequence_id: 1, ..packet };
        prost::encoding::message::encode(PACKET_TAG, &packet, &mut self.buffer);
        self.out.write_all(&self.buffer)
    }
}
