//! Gathers the jitdumps of a recording, from its own records or from the disk, with the times of its samples.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use ferf_abi::{
    ByteOrder, ClockMap, Description, EventSet, JitFile, JitPiece, Record, RecordType, Sideband, printable,
};
use ferf_analysis::{DumpClocks, MappedBinaries};
use ferf_binaries::{JitDump, JitEvent, Missing, SearchOptions, is_jit_dump};

use crate::output;

/// The functions of one process.
pub struct Dumped {
    pub pid: i32,
    /// Where its dump is, if that is on this machine.
    pub folder: Option<PathBuf>,
    /// Their times are the recording's.
    pub events: Vec<JitEvent>,
}

#[derive(Default)]
struct Process {
    /// When it first mapped a dump.
    began: Option<u64>,
    /// The records by which it mapped each.
    mapped: BTreeMap<PathBuf, Vec<u8>>,
    /// What the recording has kept: the dumps that may have more pieces, and all that the pieces have told.
    readers: HashMap<u32, JitDump>,
    events: Vec<(Option<ClockMap>, JitEvent)>,
    kept_bytes: usize,
    clock: Option<ClockMap>,
    has_ended: bool,
}

pub struct Dumps {
    events: EventSet,
    order: ByteOrder,
    files: MappedBinaries,
    clocks: DumpClocks,
    processes: BTreeMap<i32, Process>,
}

impl Dumps {
    pub fn new(description: &Description) -> Self {
        Self {
            events: description.events.clone(),
            order: description.order,
            files: MappedBinaries::new(description, &SearchOptions::default()),
            clocks: DumpClocks::new(description),
            processes: BTreeMap::new(),
        }
    }

    /// Takes the recording's next record, of any type.
    pub fn note(&mut self, record: &Record<'_>) {
        if record.kind == RecordType::TIME_CONV {
            self.clocks.note_ticks(record);
        } else if let Some(piece) = JitPiece::parse(record) {
            self.processes.entry(piece.pid).or_default().take(&piece);
        } else if let Ok(Some(Sideband::Mmap(mmap))) = Sideband::parse(record)
            && is_jit_dump(mmap.path)
        {
            let process = self.processes.entry(mmap.pid).or_default();
            process.began.get_or_insert(self.events.time(record));
            process.mapped.insert(OsStr::from_bytes(mmap.path).into(), record.bytes.into());
        }
    }

    /// Whether a process had mapped a dump before this time.
    pub fn began_before(&self, pid: i32, time: u64) -> bool {
        self.processes.get(&pid).and_then(|process| process.began).is_some_and(|began| began < time)
    }

    /// Everything that has been noted. It warns of dumps that cannot be had.
    pub fn read(&mut self) -> anyhow::Result<Vec<Dumped>> {
        let mut all = Vec::new();
        for (&pid, process) in &mut self.processes {
            if !process.has_ended {
                process.read_disk(self.order, &self.clocks, &self.files);
            }
            let folder = process.mapped.keys().find(|path| path.is_file()).and_then(|path| path.parent());
            let folder = folder.map(Path::to_owned);
            if process.events.is_empty() {
                process.began = None;
            } else {
                all.push(Dumped { pid, folder, events: process.timed_events(pid)? });
            }
        }
        if all.is_empty() {
            output::warn(["warning: no jitdump describes a function; have the runtime write one, as with node --perf-prof".into()]);
        }
        Ok(all)
    }
}

impl Process {
    fn take(&mut self, piece: &JitPiece<'_>) {
        match piece.file {
            JitFile::Dump(number) => {
                let dump = self.readers.entry(number).or_insert_with(|| JitDump::new(false));
                self.events
                    .extend(dump.read(piece.bytes.into()).into_iter().map(|event| (piece.clock, event)));
                (self.kept_bytes, self.clock) =
                    (self.kept_bytes + piece.bytes.len(), piece.clock.or(self.clock));
            }
            JitFile::End => {
                self.readers.clear();
                self.has_ended = self.kept_bytes != 0;
            }
            JitFile::Map => {}
        }
    }

    /// Prefers the files, if they have more than the recording kept.
    fn read_disk(&mut self, order: ByteOrder, clocks: &DumpClocks, files: &MappedBinaries) {
        let (mut events, mut size) = (Vec::new(), 0);
        for record in self.mapped.values().flat_map(|bytes| Record::parse(bytes, order)) {
            let Ok(Some(Sideband::Mmap(mmap))) = Sideband::parse(&record) else { continue };
            let warn = |why: Missing| {
                output::warn([format!("warning: {}: {why}; {}", printable(mmap.path), why.remedy())]);
            };
            let mut dump = JitDump::new(false);
            match files.read_jit_dump(&mmap) {
                Ok(bytes) => {
                    size += bytes.len();
                    let read = dump.read(bytes);
                    let clock = self.clock.or_else(|| clocks.of(dump.header()?));
                    events.extend(read.into_iter().map(|event| (clock, event)));
                }
                Err(why) if self.kept_bytes == 0 => warn(why),
                Err(_) => {}
            }
            if dump.is_damaged() {
                warn(Missing::DamagedJitDump);
            }
        }
        if size > self.kept_bytes {
            self.events = events;
        }
    }

    /// Without a clock, functions are there from the start, which is right as long as none takes another's place.
    fn timed_events(&mut self, pid: i32) -> anyhow::Result<Vec<JitEvent>> {
        let events = mem::take(&mut self.events);
        if events.iter().any(|(clock, _)| clock.is_none()) {
            let mut places: Vec<_> =
                events.iter().map(|(_, event)| (event.address, event.function.size)).collect();
            places.sort_unstable();
            ensure!(
                places.is_sorted_by(|&(start, size), &(next, _)| next
                    .checked_sub(start)
                    .is_some_and(|room| room >= size)),
                "process {pid} reused addresses for generated code, and its jitdump's clock is not the recording's; \
                 record with `ferf record`, or with `perf record -k 1`"
            );
        }
        let start = self.began.unwrap_or(0);
        // Time zero would be that of the mappings which were there before the recording.
        let time = |clock: Option<ClockMap>, time| clock.map_or(start, |clock| clock.time_of(time)).max(1);
        Ok(events
            .into_iter()
            .map(|(clock, event)| JitEvent { time: time(clock, event.time), ..event })
            .collect())
    }
}
