//! Which threads of a running process still need events of their own.
//!
//! Events are opened one thread and one CPU at a time, and a new thread inherits those that its parent had when
//! the fork began. So a fork that overlaps its parent's attachment yields a thread with some events or none.
//! Such a thread is attached as well, and [`crate::duplicates`] drops what it then reports twice.

use std::time::{Duration, Instant};

use ferf_abi::sideband::Task;
use ferf_abi::{ByteOrder, Records, Sideband};
use ferf_host::Host;
use foldhash::{HashMap, HashSet};

/// Threads that each make their successor would otherwise be attached again and again. To be missed after
/// this many attachments, a line of threads must have forked during every one.
const MOST_TRIES: u8 = 4;
/// How long to wait for forks that may be under way, in all, unless their threads are kept from running.
const PATIENCE: Duration = Duration::from_millis(100);
/// Clock ticks of user time that show a thread to have left the kernel. One could be rounding.
const TICKS_OF_PROGRESS: u64 = 2;

/// What is known of the threads so far.
#[derive(Default)]
pub(crate) struct Lineage {
    /// For each thread, the attachments that may have reached it; [`MOST_TRIES`] if one certainly has.
    tries: HashMap<i32, u8>,
    /// Attached threads that may be inside an older fork, each as it was when first looked at.
    unsettled: HashMap<i32, Option<Progress>>,
    /// Whether one of them waits for a CPU, and has hardly had one since.
    has_starved: bool,
    /// What the child of such a fork starts with.
    doubts: HashMap<i32, u8>,
    /// Threads that have exited. They are listed a little longer, and a leader until its process ends.
    gone: HashSet<i32>,
    /// The time of the latest fork.
    last_fork: Option<u64>,
    has_losses: bool,
    deadline: Option<Instant>,
}

impl Lineage {
    /// Whether the thread may lack events.
    pub fn is_in_doubt(&self, tid: i32) -> bool {
        !self.gone.contains(&tid) && self.tries.get(&tid).is_none_or(|&tries| tries < MOST_TRIES)
    }

    /// Notes that the thread has all its events, or else has exited. Its forks up to now must have been noted.
    pub fn note_attached(&mut self, tid: i32, is_alive: bool) {
        if !is_alive {
            self.gone.insert(tid);
            return;
        }
        let earlier = self.tries.insert(tid, MOST_TRIES).unwrap_or(0);
        self.doubts.insert(tid, earlier + 1);
        self.unsettled.insert(tid, None);
    }

    /// Learns from the forks, exits and losses among these records. A fork of a known, living thread is a repeat,
    /// or was read after the thread was attached.
    pub fn note(&mut self, records: &[u8]) {
        let mut changes = Vec::new();
        for (_, record) in Records::new(records, ByteOrder::NATIVE) {
            match Sideband::parse(&record) {
                Ok(Some(Sideband::Fork(task))) => changes.push((task, true)),
                Ok(Some(Sideband::Exit(task))) => changes.push((task, false)),
                Ok(Some(Sideband::Lost { .. })) => self.has_losses = true,
                _ => {}
            }
        }
        changes.sort_by_key(|(task, _)| task.time);
        for (Task { tid, ptid, time, .. }, is_fork) in changes {
            if !is_fork {
                self.gone.insert(tid);
            } else if self.gone.remove(&tid) || !self.tries.contains_key(&tid) {
                // A thread forks once at a time, so only its first since the attachment can be older.
                self.unsettled.remove(&ptid);
                let tries = self.doubts.remove(&ptid).or(self.tries.get(&ptid).copied());
                self.tries.insert(tid, tries.unwrap_or(0));
                self.last_fork = self.last_fork.max(Some(time));
            }
        }
    }

    /// Forgets exited threads that this sorted listing lacks, since their numbers may be used again.
    pub fn forget_others(&mut self, listed: &[i32]) {
        for tid in self.gone.extract_if(|tid| listed.binary_search(tid).is_err()) {
            self.tries.remove(&tid);
            self.doubts.remove(&tid);
        }
    }

    /// How many listings in a row must find nothing. One skips threads when others exit under it.
    pub fn quiet_scans_needed(&self) -> usize {
        if self.last_fork.is_some() { 16 } else { 2 }
    }

    /// A time after every fork so far; 0 if there was none.
    pub fn newest(&self) -> u64 {
        self.last_fork.map_or(0, |time| time + 1)
    }

    /// Whether forks may have gone unseen, so that threads with events would pass for threads without.
    pub fn is_blind(&self) -> bool {
        self.has_losses
    }

    /// The attached threads that are now seen to be outside any fork.
    pub fn find_settled(&mut self, host: &dyn Host) -> Vec<i32> {
        self.has_starved = false;
        let is_settled = |tid: &i32, first_seen: &mut Option<Progress>| {
            progress(host, *tid).is_none_or(|now| {
                let first = first_seen.get_or_insert(now);
                self.has_starved |= now.is_runnable && now.all_ticks < first.all_ticks + TICKS_OF_PROGRESS;
                !now.is_busy || now.user_ticks >= first.user_ticks + TICKS_OF_PROGRESS
            })
        };
        self.unsettled.extract_if(is_settled).map(|(tid, _)| tid).collect()
    }

    /// Trusts these threads' forks from now on. Their forks up to now must have been noted.
    pub fn trust(&mut self, settled: &[i32]) {
        for tid in settled {
            self.doubts.remove(tid);
            self.unsettled.remove(tid);
        }
    }

    /// Whether a thread may yet appear without its events, and is worth waiting for.
    pub fn is_expecting(&mut self) -> bool {
        !self.unsettled.is_empty()
            && (Instant::now() < *self.deadline.get_or_insert(Instant::now() + PATIENCE) || self.has_starved)
    }
}

/// Whether a thread is certainly outside any fork, which may wait, but never in the sleep that signals interrupt.
pub(crate) fn is_asleep(host: &dyn Host, tid: i32) -> bool {
    progress(host, tid).is_some_and(|now| !now.is_busy)
}

#[derive(Clone, Copy)]
struct Progress {
    is_runnable: bool,
    /// Runnable, or in an uninterruptible wait.
    is_busy: bool,
    user_ticks: u64,
    all_ticks: u64,
}

fn progress(host: &dyn Host, tid: i32) -> Option<Progress> {
    let stat = crate::target::stat_fields(host, tid)?;
    let mut fields = stat.split(' ');
    let (state, user_ticks) = (fields.next()?, fields.nth(10)?.parse().ok()?);
    let all_ticks = fields.next()?.parse::<u64>().ok()? + user_ticks;
    Some(Progress { is_runnable: state == "R", is_busy: matches!(state, "R" | "D"), user_ticks, all_ticks })
}
