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
const MOST_TRIES: u8 = 3;
/// How long to wait for forks that may be under way, in all.
const PATIENCE: Duration = Duration::from_millis(100);
/// Clock ticks of user time that show a thread to have left the kernel. One could be rounding.
const TICKS_OF_PROGRESS: u64 = 2;

/// What is known of the threads so far.
#[derive(Default)]
pub(crate) struct Lineage {
    /// For each thread, the attachments that may have reached it; [`MOST_TRIES`] if one certainly has.
    tries: HashMap<i32, u8>,
    /// Attached threads that may be inside an older fork, each with its user time when first looked at.
    unsettled: HashMap<i32, Option<u64>>,
    /// What the child of such a fork starts with.
    doubts: HashMap<i32, u8>,
    /// Threads that exited before they had all their events. A leader is still listed after that.
    gone: HashSet<i32>,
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

    /// Learns from the FORK records among these.
    pub fn note_forks(&mut self, records: &[u8]) {
        let fork = |(_, record)| match Sideband::parse(&record) {
            Ok(Some(Sideband::Fork(task))) => Some(task),
            _ => None,
        };
        let mut forks: Vec<Task> = Records::new(records, ByteOrder::NATIVE).filter_map(fork).collect();
        forks.sort_by_key(|fork| fork.time);
        for Task { tid, ptid, .. } in forks {
            if !self.tries.contains_key(&tid) {
                // A thread forks once at a time, so only its first since the attachment can be older.
                self.unsettled.remove(&ptid);
                let tries = self.doubts.remove(&ptid).or(self.tries.get(&ptid).copied());
                self.tries.insert(tid, tries.unwrap_or(0));
            }
        }
    }

    /// The attached threads that are now seen to be outside any fork.
    pub fn find_settled(&mut self, host: &dyn Host) -> Vec<i32> {
        let is_settled = |tid: &i32, first_seen: &mut Option<u64>| {
            // A fork may wait, but never in the sleep that signals interrupt.
            progress(host, *tid).is_none_or(|(is_busy, ticks)| {
                !is_busy || ticks >= *first_seen.get_or_insert(ticks) + TICKS_OF_PROGRESS
            })
        };
        self.unsettled.extract_if(is_settled).map(|(tid, _)| tid).collect()
    }

    /// Trusts these threads' forks from now on. Their forks up to now must have been noted.
    pub fn trust(&mut self, settled: &[i32]) {
        settled.iter().for_each(|tid| _ = self.doubts.remove(tid));
    }

    /// Whether a thread may yet appear without its events, and is worth waiting for.
    pub fn is_expecting(&mut self) -> bool {
        !self.unsettled.is_empty() && Instant::now() < *self.deadline.get_or_insert(Instant::now() + PATIENCE)
    }
}

/// Whether a thread is running or in an uninterruptible wait, and its user time.
fn progress(host: &dyn Host, tid: i32) -> Option<(bool, u64)> {
    let stat = host.text(&format!("/proc/{tid}/task/{tid}/stat"))?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((matches!(fields.next()?, "R" | "D"), fields.nth(10)?.parse().ok()?))
}
