//! What earlier records still say about living tasks, for a file that starts in the middle of a recording.
//!
//! `/proc` would tell only of the present, and not of a task that was sampled just before it exited.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferf_abi::bpf::{self, Catalog};
use ferf_abi::sideband::{Comm, Mmap, Task};
use ferf_abi::{ByteOrder, CpuMode, EventSet, JitFile, JitPiece, Record, RecordType, SampleId, Sideband};

const ORDER: ByteOrder = ByteOrder::NATIVE;
/// Records stay as they are for this many nanoseconds, since a task is still sampled during its exit or exec.
const GRACE: u64 = 250_000_000;

/// Each record with its place in time, by its first and last address. Those that are wholly covered are gone.
type Mappings = BTreeMap<(u64, u64), (u64, Arc<[u8]>)>;

#[derive(Default)]
struct Process {
    parent: i32,
    threads: BTreeMap<i32, Option<Vec<u8>>>,
    mappings: Arc<Mappings>,
}

/// Follows a recording's side-band, in memory that grows with what is alive and not with its length.
pub struct Survivors {
    events: EventSet,
    /// Records that are yet to be applied, by time and then arrival.
    recent: BTreeMap<(u64, u64), Arc<[u8]>>,
    arrivals: u64,
    applied: u64,
    /// The newest time so far, and at the end of the last round.
    newest: [u64; 2],
    processes: BTreeMap<i32, Process>,
    /// Records of the kernel's code and of control groups, by their type and address or id.
    global: BTreeMap<(RecordType, u64), Arc<[u8]>>,
    bpf: Catalog,
    /// The pieces of each living runtime's files.
    jit_pieces: BTreeMap<i32, Vec<u8>>,
}

impl Survivors {
    /// For a recording of these events.
    pub fn new(events: EventSet) -> Self {
        let (recent, processes, global, bpf, jit_pieces) = Default::default();
        Self { events, recent, arrivals: 0, applied: 0, newest: [0; 2], processes, global, bpf, jit_pieces }
    }

    /// Whether records of this type give names to the samples after them.
    pub fn is_naming(kind: RecordType) -> bool {
        use RecordType as R;
        matches!(
            kind,
            R::MMAP
                | R::MMAP2
                | R::COMM
                | R::FORK
                | R::EXIT
                | R::KSYMBOL
                | R::CGROUP
                | R::HEADER_BUILD_ID
                | R::HEADER_EVENT_TYPE
        ) || matches!(kind, R::BPF_EVENT | R::HEADER_FEATURE)
    }

    /// Takes the recording's next record, of any type.
    pub fn note(&mut self, record: &Record<'_>) {
        let time = self.events.time(record);
        self.newest[0] = self.newest[0].max(time);
        if record.kind == RecordType::HEADER_FEATURE {
            // At once, so that an earlier program's end does not take away the BTF that this one shares.
            let _ = self.bpf.note(record);
        } else if Self::is_naming(record.kind) {
            let time = if time == 0 { self.newest[0] } else { time };
            self.arrivals += 1;
            self.recent.insert((time, self.arrivals), record.bytes.into());
        } else if record.kind == RecordType::FINISHED_ROUND {
            let horizon = self.newest[1].saturating_sub(GRACE);
            self.newest[1] = self.newest[0];
            while let Some(oldest) = self.recent.first_entry().filter(|oldest| oldest.key().0 < horizon) {
                let bytes = oldest.remove();
                self.apply(&bytes);
            }
        }
    }

    /// Records that stand in for all that were noted.
    pub fn records(&self) -> Vec<u8> {
        let mut out: Vec<u8> = self.jit_pieces.values().flatten().copied().collect();
        self.bpf.write_records(ORDER, &mut out);
        self.global.values().for_each(|bytes| self.write_untimed(bytes, None, &mut out));
        for (&pid, process) in &self.processes {
            let fork = |tid, parent| Task { pid, ppid: parent, tid, ptid: parent, time: 0, is_exec: true };
            self.write(Sideband::Fork(fork(pid, process.parent)), &mut out);
            let mut mappings: Vec<_> = process.mappings.values().collect();
            mappings.sort_unstable_by_key(|(place, _)| place);
            mappings.iter().for_each(|(_, bytes)| self.write_untimed(bytes, Some(pid), &mut out));
            for (&tid, name) in &process.threads {
                if tid != pid {
                    self.write(Sideband::Fork(fork(tid, pid)), &mut out);
                }
                if let Some(name) = name {
                    self.write(Sideband::Comm(Comm { pid, tid, name, is_exec: false }), &mut out);
                }
            }
        }
        self.recent.values().for_each(|bytes| out.extend_from_slice(bytes));
        out
    }

    fn write(&self, body: Sideband<'_>, out: &mut Vec<u8>) {
        // It came in a record of much the same size.
        let _ = body.write(&SampleId::default(), &self.events[0].attr, ORDER, out);
    }

    /// A mapping goes to `heir`, which may have it from its parent.
    fn write_untimed(&self, bytes: &[u8], heir: Option<i32>, out: &mut Vec<u8>) {
        match (parse(bytes), heir) {
            (Some(Sideband::Mmap(mmap)), Some(pid)) => {
                self.write(Sideband::Mmap(Mmap { pid, tid: pid, ..mmap }), out)
            }
            (Some(body), _) => self.write(body, out),
            (None, _) => out.extend_from_slice(bytes),
        }
    }

    fn apply(&mut self, bytes: &Arc<[u8]>) {
        self.applied += 1;
        match Record::parse(bytes, ORDER).ok().and_then(|record| JitPiece::parse(&record)) {
            Some(JitPiece { pid, file: JitFile::End, .. }) => return drop(self.jit_pieces.remove(&pid)),
            Some(JitPiece { pid, .. }) => {
                return self.jit_pieces.entry(pid).or_default().extend_from_slice(bytes);
            }
            None => {}
        }
        let mut keep = |kind, key| _ = self.global.insert((kind, key), bytes.clone());
        match parse(bytes) {
            Some(Sideband::Mmap(mmap)) if mmap.mode == CpuMode::Kernel => keep(RecordType::MMAP, mmap.start),
            Some(Sideband::Mmap(mmap)) => {
                let mappings = Arc::make_mut(&mut self.processes.entry(mmap.pid).or_default().mappings);
                let (start, end) = (mmap.start, mmap.start.saturating_add(mmap.len));
                mappings.extract_if((start, 0)..(end, 0), |span, _| span.1 <= end).for_each(drop);
                mappings.insert((start, end), (self.applied, bytes.clone()));
            }
            Some(Sideband::Comm(comm)) => {
                let process = self.processes.entry(comm.pid).or_default();
                if comm.is_exec {
                    *process = Process { parent: process.parent, ..Process::default() };
                }
                process.threads.insert(comm.tid, Some(comm.name.into()));
            }
            Some(Sideband::Fork(fork)) => self.fork(&fork),
            Some(Sideband::Exit(exit)) => {
                let is_last = |process: &mut Process| {
                    process.threads.remove(&exit.tid);
                    process.threads.is_empty()
                };
                if self.processes.get_mut(&exit.pid).is_some_and(is_last) {
                    self.processes.remove(&exit.pid);
                }
            }
            Some(Sideband::Ksymbol(symbol)) if symbol.flags & 1 == 0 => {
                keep(RecordType::KSYMBOL, symbol.addr)
            }
            Some(Sideband::Ksymbol(gone)) => _ = self.global.remove(&(RecordType::KSYMBOL, gone.addr)),
            Some(Sideband::BpfEvent { kind: bpf::LOAD, id, .. }) => keep(RecordType::BPF_EVENT, id.into()),
            Some(Sideband::BpfEvent { id, .. }) => {
                self.global.remove(&(RecordType::BPF_EVENT, id.into()));
                self.bpf.remove(id);
            }
            Some(Sideband::Cgroup { id, .. }) => keep(RecordType::CGROUP, id),
            _ => keep(RecordType::HEADER_BUILD_ID, self.applied),
        }
    }

    fn fork(&mut self, fork: &Task) {
        let parent = self.processes.get(&fork.ppid);
        let name = parent.and_then(|parent| parent.threads.get(&fork.ptid)?.clone());
        if fork.pid == fork.tid {
            let mappings = parent.filter(|_| !fork.is_exec).map(|parent| parent.mappings.clone());
            let child =
                Process { parent: fork.ppid, mappings: mappings.unwrap_or_default(), ..Process::default() };
            self.processes.insert(fork.pid, child);
        }
        self.processes.entry(fork.pid).or_default().threads.insert(fork.tid, name);
    }
}

fn parse(bytes: &[u8]) -> Option<Sideband<'_>> {
    Sideband::parse(&Record::parse(bytes, ORDER).ok()?).ok()?
}
