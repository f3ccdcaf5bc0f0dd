//! The one seam to the running kernel.
//!
//! [`Host`] sits at the level of system calls: kernel files, events and their rings. [`Linux`] is the real
//! one; the `fake` feature adds a described machine for tests. [`Handle`] and [`Ring`] own an open event
//! and its buffer, [`machine`] reads facts about the machine, and a [`Workload`] is the command to measure.

mod aux_ring;
mod bpf;
mod bpf_load;
pub mod channel;
mod commands;
pub mod cpu_list;
#[cfg(feature = "fake")]
pub mod fake;
mod handle;
mod lingering;
mod linux;
mod locale;
pub mod machine;
mod punctual;
mod stop;
mod tracefs;
mod workload;

use std::io::{self, BufRead, Read};
use std::path::PathBuf;
use std::time::Duration;

pub use aux_ring::AuxMemory;
pub use bpf_load::{BpfMap, MapKind, attach_bpf, inner_pid_namespace};
pub use commands::{CommandFile, Sweeper};
use ferf_abi::Attr;
pub use handle::{Handle, Ring, Unread};
pub use linux::{Linux, clock_now, ticks_now};
pub use locale::number_marks;
pub use punctual::wake_punctually;
pub use rustix::io::Errno;
pub use stop::{Stop, die_of, note_user_signal};
pub use tracefs::{NoTracefs, Tracefs};
pub use workload::{Usage, Workload};

/// An open event's number. [`Handle`] owns one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor(i32);

/// Whose activity an event sees.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    /// One thread; 0 is the caller.
    Thread(i32),
    /// Whatever runs.
    Everything,
    /// The tasks of the control group with this folder.
    Cgroup(PathBuf),
}

/// A request to an open event.
#[derive(Clone, Copy, Debug)]
pub enum Control {
    /// Start counting, in inherited copies too.
    Enable,
    /// Stop counting.
    Disable,
    /// Write records to this other event's ring.
    OutputTo(Descriptor),
}

/// The memory that the kernel writes records to. Positions only grow; offsets wrap.
pub trait RingMemory: Send {
    /// Bytes of room for records: a power of two.
    fn size(&self) -> usize;
    /// The position just past the last whole record.
    fn head(&self) -> u64;
    /// Copies bytes that lie between the tail and the head, and do not wrap.
    fn copy(&self, offset: usize, out: &mut [u8]);
    /// Lets the kernel overwrite everything before this position.
    fn release(&mut self, tail: u64);
}

/// A BPF program that was found loaded.
#[derive(Clone, Debug)]
pub struct LoadedBpf {
    /// Its code and lines.
    pub program: ferf_abi::bpf::Program,
    /// Its BTF, if it has some and that was wanted.
    pub types: Option<Vec<u8>>,
}

/// A kernel. It is called for each batch of records, never for each sample.
pub trait Host: Send + Sync {
    /// Opens a file of procfs or sysfs.
    fn open_file(&self, path: &str) -> io::Result<Box<dyn BufRead>>;
    /// The names in a folder, sorted.
    fn list(&self, path: &str) -> io::Result<Vec<String>>;
    /// Mounts tracefs where no other process sees it, for as long as the host lives, and returns its folder.
    fn mount_tracefs(&self) -> Result<String, Errno>;
    /// The size of a page of memory.
    fn page_size(&self) -> usize;
    /// Raises the limit on open files as far as is allowed. False if it was there already.
    fn raise_descriptor_limit(&self) -> bool;
    /// Raises the limit on locked memory as far as is allowed. False if it was there already.
    fn raise_lock_limit(&self) -> bool;
    /// Copies a running thread's memory without stopping it, and returns how much came before the first
    /// page that cannot be read.
    fn read_memory(&self, tid: i32, address: u64, out: &mut [u8]) -> Result<usize, Errno>;
    /// The lowest id of a BPF program above `after`; [`Errno::NOENT`] past the last.
    fn next_bpf_program(&self, after: u32) -> Result<u32, Errno>;
    /// A BPF program, with its BTF if `wants_types` says so of that id.
    fn bpf_program(&self, id: u32, wants_types: &dyn Fn(u32) -> bool) -> Result<LoadedBpf, Errno>;

    /// `perf_event_open`, on one CPU or on whichever the thread uses.
    fn open_event(
        &self,
        attr: &Attr,
        subject: &Subject,
        cpu: Option<u32>,
        leader: Option<Descriptor>,
    ) -> Result<Descriptor, Errno>;
    /// The id that the event's records carry.
    fn event_id(&self, event: Descriptor) -> Result<u64, Errno>;
    /// Starts, stops or redirects an event.
    fn control(&self, event: Descriptor, request: Control) -> Result<(), Errno>;
    /// Reads an event's counters, and returns their length.
    fn read_event(&self, event: Descriptor, out: &mut [u8]) -> Result<usize, Errno>;
    /// Gives an event a ring of `pages` pages, a power of two.
    fn map_ring(&self, event: Descriptor, pages: usize) -> Result<Box<dyn RingMemory>, Errno>;
    /// Gives an AUX ring of `pages` pages, a power of two, to the owner of a ring of `data_pages`.
    fn map_aux(
        &self,
        event: Descriptor,
        data_pages: usize,
        pages: usize,
        is_overwritten: bool,
    ) -> Result<Box<dyn AuxMemory>, Errno>;
    /// Gives an event a filter, in the kernel's syntax.
    fn set_filter(&self, event: Descriptor, filter: &str) -> Result<(), Errno>;
    /// Sleeps until a ring wants reading, `stop` is raised or the time is up. Says of each event whether
    /// every task that it followed has exited.
    fn wait(&self, events: &[Descriptor], stop: &Stop, timeout: Duration) -> Vec<bool>;
    /// Keeps the kernel's side of these events open until shortly after this process exits, if it can.
    /// Only the first call has an effect.
    fn keep_past_exit(&self, events: &[Descriptor]);
    /// Closes an event.
    fn close(&self, event: Descriptor);

    /// All of a file.
    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_file(path)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// All of a file, as trimmed text; `None` if it cannot be read.
    fn text(&self, path: &str) -> Option<String> {
        self.read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())
    }
}
