//! Adds to a session's records what runtimes write to their perf maps and dumps, as they write it.

use std::collections::BTreeSet;
use std::collections::btree_map::{BTreeMap, Entry};
use std::mem;
use std::sync::Arc;
use std::time::SystemTime;

use ferf_abi::sideband::Mmap;
use ferf_abi::{
    ByteOrder, Chunk, CpuMode, Damage, Description, JitFile, JitPiece, Record, RecordType, Sideband, Source,
};
use ferf_binaries::{Growth, JitDump, LiveRuntime, is_jit_dump};
use ferf_capture::{Clocks, Session};
use ferf_host::Linux;

use super::watcher::live_mapping;

/// Each process that is followed takes two or three descriptors.
const MOST_RUNTIMES: usize = 256;
/// The least nanoseconds between looks at the files, which also take at most one part in [`SHARE`] of the time.
const PAUSE: u64 = 5_000_000;
const SHARE: u64 = 20;
/// Enough of a dump to hold its header.
const DUMP_START: usize = 256;

struct Followed {
    runtime: LiveRuntime,
    known_at: u64,
    /// By `CLOCK_MONOTONIC`: when the last look began, and when the map was last seen to have grown.
    looked: u64,
    map_grew: u64,
    /// Each dump's start, for the clock that it names.
    headers: BTreeMap<u32, JitDump>,
}

/// A session, with [`JitPiece`]s among its records.
pub struct WithRuntimes<'a> {
    session: &'a mut Session,
    clocks: Clocks,
    began: SystemTime,
    followed: BTreeMap<i32, Followed>,
    /// Those of them that were there before the recording, and have not run since. Their files are left alone:
    /// they may be large, and tell of another user's program.
    dormant: BTreeSet<i32>,
    has_waiting_time: bool,
    next_look: u64,
    /// The session's next chunk, while the pieces that were found with it go first.
    waiting: Option<Chunk>,
    pieces: Vec<u8>,
}

impl<'a> WithRuntimes<'a> {
    /// `began` is a time before the session's command started. Where the recording `has_waiting_time`, a process
    /// that never runs has stacks too.
    pub fn new(session: &'a mut Session, began: SystemTime, has_waiting_time: bool) -> Self {
        let clocks = Clocks::new(Arc::new(Linux::from_environment()), &session.description().events[0].attr);
        Self {
            session,
            clocks,
            began,
            followed: BTreeMap::new(),
            dormant: BTreeSet::new(),
            has_waiting_time,
            next_look: 0,
            waiting: None,
            pieces: Vec::new(),
        }
    }

    fn notice(&mut self, chunk: &Chunk) {
        for (_, record) in chunk.records(ByteOrder::NATIVE) {
            if !self.dormant.is_empty() {
                self.wake_writer_of(&record);
            }
            if record.kind == RecordType::MMAP2
                && let Ok(Some(Sideband::Mmap(mmap @ Mmap { mode: CpuMode::User, is_code: true, .. }))) =
                    Sideband::parse(&record)
                && (mmap.may_hold_generated_code() || is_jit_dump(mmap.path))
            {
                self.follow(&mmap, self.session.description().events.time(&record));
            }
        }
    }

    /// Any record shows that a process runs: a trace has no samples, and a fork passes its code on.
    fn wake_writer_of(&mut self, record: &Record<'_>) {
        let events = &self.session.description().events;
        let writer = match record.kind {
            RecordType::SAMPLE => events.sample(record).ok().map(|(_, sample)| sample.pid),
            kind if kind.is_kernel() => {
                events.sample_id(record).ok().filter(|(_, id)| id.time != 0).map(|(_, id)| id.pid)
            }
            _ => None,
        };
        if writer.is_some_and(|pid| self.dormant.remove(&pid)) {
            self.next_look = 0;
        }
    }

    fn follow(&mut self, mmap: &Mmap<'_>, time: u64) {
        let has_room = self.followed.len() < MOST_RUNTIMES;
        let followed = match self.followed.entry(mmap.pid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) if has_room => {
                let runtime = LiveRuntime::new(mmap.pid as u32, self.began);
                // Time zero would put the pieces among the records that describe running processes.
                let followed = Followed {
                    runtime,
                    known_at: time.max(1),
                    looked: 0,
                    map_grew: 0,
                    headers: BTreeMap::new(),
                };
                write(&followed.piece(mmap.pid, JitFile::Map), &mut self.pieces);
                if time == 0 && !self.has_waiting_time {
                    self.dormant.insert(mmap.pid);
                }
                self.next_look = 0;
                place.insert(followed)
            }
            Entry::Vacant(_) => return,
        };
        let dump = live_mapping(mmap).filter(|_| is_jit_dump(mmap.path));
        if let Some(number) = dump.and_then(|dump| followed.runtime.add_dump(&dump)) {
            write(&followed.piece(mmap.pid, JitFile::Dump(number)), &mut self.pieces);
        }
    }

    fn look(&mut self) {
        let (first, clocks, pieces) = (Clocks::now(), &mut self.clocks, &mut self.pieces);
        self.followed.retain(|&pid, followed| {
            if self.dormant.contains(&pid) {
                return true;
            }
            let began = Clocks::now();
            let (growths, has_ended) = followed.runtime.look();
            let ended = Clocks::now();
            growths.iter().for_each(|growth| followed.keep(pid, growth, ended, clocks, pieces));
            followed.looked = began;
            if has_ended {
                write(&followed.piece(pid, JitFile::End), pieces);
            }
            !has_ended
        });
        self.next_look = first + PAUSE.max((Clocks::now() - first) * SHARE);
    }
}

impl Followed {
    fn piece(&self, pid: i32, file: JitFile) -> JitPiece<'static> {
        JitPiece { pid, known_at: self.known_at, file, written: [0, u64::MAX], clock: None, bytes: &[] }
    }

    fn keep(&mut self, pid: i32, growth: &Growth, seen: u64, clocks: &mut Clocks, out: &mut Vec<u8>) {
        let monotonic = clocks.of_monotonic();
        let mut piece = self.piece(pid, growth.dump.map_or(JitFile::Map, JitFile::Dump));
        // A map that is written anew may tell of any change since the one before.
        let after = if growth.is_rewritten { self.map_grew } else { self.looked };
        piece.written =
            monotonic.map_or(piece.written, |clock| [after, seen].map(|time| clock.time_of(time)));
        if let Some(number) = growth.dump {
            let start = self.headers.entry(number).or_default();
            if start.header().is_none() {
                start.read(growth.bytes[..growth.bytes.len().min(DUMP_START)].to_vec());
            }
            piece.clock =
                if start.header().is_some_and(|it| it.has_ticks) { clocks.of_ticks() } else { monotonic };
        } else {
            self.map_grew = seen;
        }
        let mut rest = &growth.bytes[..];
        while !rest.is_empty() {
            let line_end =
                |from: usize| rest[from..].iter().position(|&byte| byte == b'\n').map(|at| from + at + 1);
            let room = &rest[..rest.len().min(JitPiece::ROOM)];
            // A map's pieces hold whole lines, so a line that fits in none loses the end of its name.
            let (kept, next) = match room.iter().rposition(|&byte| byte == b'\n') {
                _ if growth.dump.is_some() || room.len() == rest.len() => (room.len(), room.len()),
                Some(newline) => (newline + 1, newline + 1),
                None => (room.len(), line_end(room.len()).unwrap_or(rest.len())),
            };
            write(&JitPiece { bytes: &rest[..kept], ..piece }, out);
            rest = &rest[next..];
        }
    }
}

fn write(piece: &JitPiece<'_>, out: &mut Vec<u8>) {
    // No piece is given more bytes than it has room for.
    let _ = piece.write(ByteOrder::NATIVE, out);
}

impl Source for WithRuntimes<'_> {
    fn description(&self) -> &Description {
        self.session.description()
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        if let Some(waiting) = self.waiting.take() {
            *chunk = waiting;
            return Ok(true);
        }
        let has_more = self.session.fill(chunk)?;
        if has_more {
            self.notice(chunk);
        }
        if !self.followed.is_empty() && (!has_more || self.next_look <= Clocks::now()) {
            self.look();
        }
        if !has_more {
            self.followed.clear();
        }
        if self.pieces.is_empty() {
            return Ok(has_more);
        }
        self.waiting = Some(mem::replace(chunk, mem::take(&mut self.pieces).into())).filter(|_| has_more);
        Ok(true)
    }
}
