//! Threads and address spaces as they were at any recent moment.
//!
//! Because every entry carries its time, samples can be looked up in any order. Copies are cheap, so
//! workers read a snapshot without locks while the [`Builder`] goes on.

mod address_space;
mod builder;
mod history;
mod jit_files;
mod runtime;
mod shared_map;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use ferf_abi::CpuMode;

pub(crate) use self::address_space::{AddressSpace, Epoch, Segment};
pub(crate) use self::builder::{Builder, Labels};
use self::history::History;
pub(crate) use self::history::Stamp;
use self::shared_map::SharedMap;

/// A thread's name.
#[derive(Clone, Debug)]
struct Comm {
    /// Its index in [`Labels::comms`].
    id: u32,
    text: Arc<str>,
    /// The thread has exited, though it may still be sampled on its way out.
    is_gone: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Timeline {
    threads: SharedMap<History<Option<Comm>>>,
    /// A process id has a new address space each time that it is reused.
    processes: SharedMap<History<AddressSpace>>,
    kernel: Arc<AddressSpace>,
    cgroups: Arc<foldhash::HashMap<u64, Arc<str>>>,
}

impl Timeline {
    pub fn task(&self, pid: i32, tid: i32, at: Stamp) -> Task<'_> {
        let mut span = Stamp::default()..Stamp::END;
        let comm = self.threads.get(tid).and_then(|names| names.at(at, &mut span)?.as_ref());
        let user = self.processes.get(pid).and_then(|spaces| spaces.at(at, &mut span));
        let user_epoch = user.and_then(|space| space.epoch(at, &mut span));
        let kernel_epoch = self.kernel.epoch(at, &mut span);
        Task { pid, tid, timeline: self, comm, user, user_epoch, kernel_epoch, at, span }
    }
}

/// A thread at one moment.
#[derive(Clone, Debug)]
pub struct Task<'t> {
    /// Its process.
    pub pid: i32,
    /// Its own id.
    pub tid: i32,
    timeline: &'t Timeline,
    comm: Option<&'t Comm>,
    user: Option<&'t AddressSpace>,
    user_epoch: Option<Epoch>,
    kernel_epoch: Option<Epoch>,
    at: Stamp,
    /// The moments for which all the rest holds.
    span: Range<Stamp>,
}

impl<'t> Task<'t> {
    /// Becomes another thread or moment. Samples come in runs from one thread, so this seldom looks anything up.
    #[inline]
    pub(crate) fn seek(&mut self, pid: i32, tid: i32, at: Stamp) {
        if self.tid == tid && self.pid == pid && self.span.contains(&at) {
            self.at = at;
        } else {
            *self = self.timeline.task(pid, tid, at);
        }
    }

    /// Another thread at the same moment.
    pub fn other(&self, pid: i32, tid: i32) -> Self {
        self.timeline.task(pid, tid, self.at)
    }

    /// The thread's printable name, or `:TID` if the recording gives none.
    #[inline]
    pub fn comm(&self) -> Cow<'t, str> {
        self.comm.map_or_else(|| unnamed_comm(self.tid).into(), |comm| Cow::Borrowed(&*comm.text))
    }

    /// The name that `perf script` shows, which forgets a thread once it has exited.
    #[inline]
    pub fn living_comm(&self) -> Cow<'t, str> {
        if self.comm.is_some_and(|comm| comm.is_gone) { unnamed_comm(self.tid).into() } else { self.comm() }
    }

    /// The path of a control group.
    pub fn cgroup(&self, id: u64) -> Option<&'t str> {
        self.timeline.cgroups.get(&id).map(Arc::as_ref)
    }

    /// The time at which its name or its code next changes.
    pub(crate) fn unchanged_until(&self) -> u64 {
        self.span.end.time
    }

    pub(crate) fn generates_code(&self) -> bool {
        self.user.is_some_and(|space| space.runtime.is_some())
    }

    pub(crate) fn moment(&self) -> Stamp {
        self.at
    }

    #[inline]
    pub(crate) fn comm_id(&self) -> Option<u32> {
        self.comm.map(|comm| comm.id)
    }

    #[inline]
    pub(crate) fn epoch(&self, mode: CpuMode) -> Option<Epoch> {
        match mode {
            CpuMode::User => self.user_epoch,
            CpuMode::Kernel => self.kernel_epoch,
            _ => None,
        }
    }

    pub(crate) fn find(&self, mode: CpuMode, address: u64) -> Option<&'t Segment> {
        match mode {
            CpuMode::User => self.user?.find(address, self.at),
            CpuMode::Kernel => self.timeline.kernel.find(address, self.at),
            _ => None,
        }
    }
}

pub(crate) fn unnamed_comm(tid: i32) -> String {
    format!(":{tid}")
}
