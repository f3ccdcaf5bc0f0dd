//! Applies side-band records, in time order, to a [`Timeline`].

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use ferf_abi::sideband::{self, Ksymbol, Mmap};
use ferf_abi::{CpuMode, Description, JitPiece, Sideband, printable};
use ferf_binaries::{SearchOptions, is_jit_dump};
use foldhash::HashMap;

use super::address_space::Change;
use super::jit_files::JitFiles;
use super::runtime::Runtime;
use super::{AddressSpace, Comm, Epoch, Segment, Stamp, Timeline};
use crate::intern::Interner;
use crate::object::{Object, Objects};

/// Nanoseconds of history kept beyond need, for samples taken as a thread exits and for records that come late.
const GRACE: u64 = 5_000_000_000;

/// The names that outlive the timeline, for rows that were summed by number.
#[derive(Debug, Default)]
pub(crate) struct Labels {
    pub comms: Interner<Arc<str>>,
    /// The last name of each thread.
    pub threads: HashMap<i32, u32>,
    pub cgroups: Arc<HashMap<u64, Arc<str>>>,
}

pub(crate) struct Builder {
    timeline: Arc<Timeline>,
    pub objects: Objects,
    pub jit_files: JitFiles,
    labels: Labels,
    /// The number of live threads in each process whose start was recorded. Others may have threads unseen.
    live_threads: HashMap<i32, u32>,
    /// Threads that are gone, oldest first, each with its process if it was the last there.
    exited: VecDeque<(Stamp, i32, Option<i32>)>,
    now: Stamp,
    horizon: u64,
    last_epoch: Epoch,
}

impl Builder {
    pub fn new(description: &Description, search: &SearchOptions) -> Self {
        let mut builder = Self {
            timeline: Arc::default(),
            objects: Objects::new(description, search),
            jit_files: JitFiles::new(description),
            labels: Labels::default(),
            live_threads: HashMap::default(),
            exited: VecDeque::new(),
            now: Stamp::default(),
            horizon: 0,
            last_epoch: 0,
        };
        builder.rename(0, b"swapper");
        builder
    }

    pub fn snapshot(&self) -> Arc<Timeline> {
        self.timeline.clone()
    }

    pub fn into_labels(self) -> Labels {
        Labels { cgroups: self.timeline.cgroups.clone(), ..self.labels }
    }

    /// Applies a record. One that comes late, or has no time, takes effect from the latest moment so far.
    pub fn apply(&mut self, at: Stamp, record: &Sideband<'_>) {
        self.now = self.now.max(at);
        match record {
            Sideband::Mmap(mmap) if mmap.mode == CpuMode::Kernel => self.map_kernel(mmap),
            Sideband::Mmap(mmap) if matches!(mmap.mode, CpuMode::User | CpuMode::Unknown) => {
                self.map_user(mmap)
            }
            Sideband::Comm(comm) => {
                self.rename(comm.tid, comm.name);
                let space = self.timeline.processes.get(comm.pid).and_then(|spaces| spaces.latest());
                if comm.is_exec && space.is_some_and(|space| space.runtime.is_some()) {
                    runtime_of(&mut self.timeline, comm.pid, self.now).exec(self.now.time);
                }
            }
            Sideband::Fork(fork) => self.fork(fork),
            Sideband::Exit(exit) => self.exit(exit),
            Sideband::Ksymbol(symbol) => self.announce(symbol),
            Sideband::BpfEvent { kind: ferf_abi::bpf::LOAD, id, .. } => self.objects.bpf.join(*id),
            Sideband::Cgroup { id, path } => {
                Arc::make_mut(&mut Arc::make_mut(&mut self.timeline).cgroups)
                    .insert(*id, printable(path).into());
            }
            _ => {}
        }
    }

    /// Applies a piece of a runtime's files, unless its pid has passed to another process.
    pub fn apply_piece(&mut self, piece: &JitPiece<'_>) {
        let born = self.timeline.processes.get(piece.pid).and_then(|spaces| spaces.last_change());
        if born.is_some_and(|born| born.time <= piece.known_at) {
            let runtime = runtime_of(&mut self.timeline, piece.pid, self.now);
            self.jit_files.apply(piece, runtime, &mut self.objects);
        }
    }

    /// Forgets threads and processes that ended well before `oldest`, the time of the oldest sample to come.
    pub fn retire(&mut self, oldest: u64) {
        self.horizon = self.horizon.max(oldest.saturating_sub(GRACE));
        while let Some((at, tid, pid)) = self.exited.pop_front_if(|(at, ..)| at.time < self.horizon) {
            let timeline = Arc::make_mut(&mut self.timeline);
            // An id that was used again since then has a later change.
            if timeline.threads.get(tid).is_some_and(|names| names.last_change() <= Some(at)) {
                timeline.threads.remove(tid);
            }
            if let Some(pid) = pid.filter(|&pid| {
                timeline.processes.get(pid).is_some_and(|spaces| spaces.last_change() <= Some(at))
            }) {
                timeline.processes.remove(pid);
            }
        }
    }

    fn change(&mut self) -> Change {
        self.last_epoch = self.last_epoch.wrapping_add(1);
        Change { at: self.now, epoch: self.last_epoch, horizon: self.horizon }
    }

    fn map_user(&mut self, mmap: &Mmap<'_>) {
        let space = self.timeline.processes.get(mmap.pid).and_then(|spaces| spaces.latest());
        let text = space.and_then(|space| space.mapping(mmap.start.saturating_add(mmap.len / 2), self.now));
        if text.is_some_and(|text| text.is_code && text.object.is_remapped_by(mmap, &text.addresses)) {
            return;
        }
        let (object, change) = (self.objects.for_user_mapping(mmap), self.change());
        let pgoff = if mmap.path == b"[vdso]" { 0 } else { mmap.pgoff };
        let bias = if object.is_file() { pgoff.wrapping_sub(mmap.start) } else { 0 };
        let addresses = mmap.start..mmap.start.saturating_add(mmap.len);
        let (is_code, is_generated) = (mmap.is_code, mmap.is_code && mmap.may_hold_generated_code());
        let segment =
            Segment { addresses: addresses.clone(), bias, object, is_code, since: change.at, is_generated };
        space_of(&mut self.timeline, mmap.pid, change.at).replace(addresses, Some(segment), change);
        if is_code && is_jit_dump(mmap.path) {
            let runtime = runtime_of(&mut self.timeline, mmap.pid, change.at);
            self.jit_files.read_mapped(mmap, runtime, &mut self.objects);
        }
    }

    fn map_kernel(&mut self, mmap: &Mmap<'_>) {
        let (object, change) = (self.objects.for_kernel_mapping(mmap), self.change());
        // A recorder that may not see kernel addresses writes zeros, which stand for all of them.
        let is_hidden = mmap.start == 0 && mmap.len == 0 && mmap.path.starts_with(b"[kernel");
        let addresses = mmap.start..if is_hidden { u64::MAX } else { mmap.start.saturating_add(mmap.len) };
        self.place_in_kernel(addresses, Some(object), change);
    }

    fn announce(&mut self, symbol: &Ksymbol<'_>) {
        let change = self.change();
        let addresses = symbol.addr..symbol.addr.saturating_add(symbol.len.into());
        let object = (symbol.flags & 1 == 0).then(|| self.objects.for_kernel_symbol(symbol));
        self.place_in_kernel(addresses, object, change);
    }

    fn place_in_kernel(&mut self, addresses: Range<u64>, object: Option<Arc<Object>>, change: Change) {
        let place = |object| Segment {
            addresses: addresses.clone(),
            since: change.at,
            is_generated: false,
            ..Segment::of(object)
        };
        let segment = object.map(place);
        Arc::make_mut(&mut Arc::make_mut(&mut self.timeline).kernel).replace(addresses, segment, change);
    }

    /// An exec keeps the old mappings, since samples taken inside it still return to the old program.
    fn rename(&mut self, tid: i32, name: &[u8]) {
        let id = self.labels.comms.intern(printable(name).into());
        self.set_comm(tid, Some(Comm { id, text: self.labels.comms[id as usize].clone(), is_gone: false }));
    }

    fn set_comm(&mut self, tid: i32, comm: Option<Comm>) {
        self.labels.threads.extend(comm.as_ref().map(|comm| (tid, comm.id)));
        Arc::make_mut(&mut self.timeline).threads.edit(tid).push(self.now, comm, self.horizon);
    }

    fn fork(&mut self, fork: &sideband::Task) {
        let inherited = self.timeline.threads.get(fork.ptid).and_then(|names| names.latest()?.clone());
        self.set_comm(fork.tid, inherited.map(|comm| Comm { is_gone: false, ..comm }));
        if fork.pid == fork.ppid || fork.pid != fork.tid {
            self.live_threads.entry(fork.pid).and_modify(|threads| *threads += 1);
            return;
        }
        let parent = self
            .timeline
            .processes
            .get(fork.ppid)
            .and_then(|spaces| spaces.latest())
            .filter(|_| !fork.is_exec);
        let space = parent.map(|parent| parent.fork(self.now.time)).unwrap_or_default();
        Arc::make_mut(&mut self.timeline).processes.edit(fork.pid).push(self.now, space, self.horizon);
        if fork.is_exec || self.now.time == 0 {
            self.live_threads.remove(&fork.pid);
        } else {
            self.live_threads.insert(fork.pid, 1);
        }
    }

    fn exit(&mut self, exit: &sideband::Task) {
        // The EXIT record itself is still the living thread's.
        self.now.position += 1;
        let last = self.timeline.threads.get(exit.tid).and_then(|names| names.latest()?.clone());
        self.set_comm(exit.tid, last.map(|comm| Comm { is_gone: true, ..comm }));
        let threads = self.live_threads.get_mut(&exit.pid);
        let is_last = threads.is_some_and(|threads| {
            *threads -= 1;
            *threads == 0
        });
        if is_last {
            self.live_threads.remove(&exit.pid);
        }
        self.exited.push_back((self.now, exit.tid, is_last.then_some(exit.pid)));
    }

    /// Stops retiring processes, whose threads can no longer be counted once records are lost.
    pub fn note_loss(&mut self) {
        self.live_threads.clear();
    }
}

/// A process's present address space, which starts `now` if it has none.
fn space_of(timeline: &mut Arc<Timeline>, pid: i32, now: Stamp) -> &mut AddressSpace {
    Arc::make_mut(timeline).processes.edit(pid).latest_or_default(now)
}

fn runtime_of(timeline: &mut Arc<Timeline>, pid: i32, now: Stamp) -> &mut Runtime {
    Arc::make_mut(space_of(timeline, pid, now).runtime.get_or_insert_default())
}
