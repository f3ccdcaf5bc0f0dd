//! What is remembered of threads and processes between their calls.

use ferf_abi::Sideband;
use ferf_syscalls::Descriptors;
use foldhash::{HashMap, HashSet};

/// More than any call has; older ones belong to calls whose ends were not seen.
const MOST_STRINGS: usize = 8;

/// A call that has begun.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub time: u64,
    /// The place of its table in the pair.
    pub table: usize,
    pub number: i64,
    pub values: [u64; 6],
    pub is_exec: bool,
    /// Whether it has been printed as unfinished.
    pub is_printed: bool,
}

#[derive(Default)]
pub(super) struct Thread {
    pub entry: Option<Entry>,
    /// The entry's text and that of its stack, if it is to be shown.
    pub text: Vec<u8>,
    pub stack: Vec<u8>,
    /// The strings that came since the last exit, and how many more could not be read.
    pub strings: Vec<(u64, Vec<u8>)>,
    pub unread: usize,
    /// Whether a fork made it, and has yet to return in it.
    pub is_new: bool,
}

impl Thread {
    pub fn add_string(&mut self, address: u64, text: Option<&[u8]>) {
        if self.strings.len() == MOST_STRINGS {
            self.strings.remove(0);
        }
        match text {
            Some(text) => self.strings.push((address, text.into())),
            None => {
                self.strings.retain(|(at, _)| *at != address);
                self.unread += 1;
            }
        }
    }

    pub fn forget_call(&mut self) {
        (self.entry, self.unread, self.is_new) = (None, 0, false);
        self.strings.clear();
        self.text.clear();
    }
}

#[derive(Default)]
pub(super) struct Process {
    /// The place of its table in the pair.
    pub table: usize,
    pub descriptors: Descriptors,
    threads: HashSet<i32>,
}

#[derive(Default)]
pub(super) struct Tasks {
    pub threads: HashMap<i32, Thread>,
    pub processes: HashMap<i32, Process>,
    /// Whether the kernel has 64 bits, so that a process with 32 needs the second table.
    pub has_compat: bool,
}

impl Tasks {
    #[inline]
    pub fn get(&mut self, pid: i32, tid: i32) -> (&mut Thread, &mut Process) {
        let process = self.processes.entry(pid).or_default();
        let new = || (process.threads.insert(tid), Thread::default()).1;
        (self.threads.entry(tid).or_insert_with(new), process)
    }

    pub fn apply(&mut self, sideband: &Sideband<'_>) {
        match sideband {
            Sideband::Fork(task) => {
                let parent =
                    self.processes.get(&task.ppid).filter(|_| task.pid != task.ppid && !task.is_exec);
                if let Some(Process { table, descriptors, .. }) = parent {
                    let child =
                        Process { table: *table, descriptors: descriptors.clone(), ..Process::default() };
                    self.processes.insert(task.pid, child);
                }
                self.threads.remove(&task.tid);
                self.get(task.pid, task.tid).0.is_new = !task.is_exec;
            }
            Sideband::Exit(task) => {
                self.threads.remove(&task.tid);
                let process = self.processes.entry(task.pid).or_default();
                process.threads.remove(&task.tid);
                if process.threads.is_empty() {
                    self.processes.remove(&task.pid);
                }
            }
            Sideband::Comm(comm) if comm.is_exec => self.exec(comm.pid),
            // The kernel's own mappings are below 4 GiB only in a 32-bit process.
            Sideband::Mmap(mmap)
                if self.has_compat && [&b"[vdso]"[..], b"[sigpage]"].contains(&mmap.path) =>
            {
                self.processes.entry(mmap.pid).or_default().table = usize::from(mmap.start >> 32 == 0);
            }
            _ => {}
        }
    }

    /// The thread that runs an exec takes its leader's id, and the others are gone.
    fn exec(&mut self, pid: i32) {
        let process = self.processes.entry(pid).or_default();
        process.table = 0;
        process.descriptors.exec();
        let threads: Vec<_> = process.threads.drain().filter_map(|tid| self.threads.remove(&tid)).collect();
        let runner = threads.into_iter().find(|thread| thread.entry.is_some_and(|entry| entry.is_exec));
        *self.get(pid, pid).0 = runner.unwrap_or_default();
    }

    /// Forgets whatever lost records may have changed.
    pub fn distrust(&mut self) {
        self.threads.values_mut().for_each(Thread::forget_call);
        self.processes.values_mut().for_each(|process| process.descriptors.clear());
    }
}
