//! Attaches to every thread of a running process, while they come and go.

use std::thread;
use std::time::{Duration, Instant};

use ferf_abi::sideband::Comm;
use ferf_abi::{ByteOrder, RecordType, SampleId, Sideband};

use super::{Attempt, Failure, Opened};
use crate::lineage::{Lineage, is_asleep};
use crate::{duplicates, running};

/// A process whose threads keep escaping is given up on this long after the first look at them.
const LONGEST_CHASE: Duration = Duration::from_secs(3);
const SCAN_PAUSE: Duration = Duration::from_millis(2);

impl Attempt<'_> {
    /// Attaches to threads until all have events, of their own or inherited.
    pub(super) fn follow_threads(&self, opened: &mut Opened) -> Result<(), Failure> {
        let (host, mut lineage) = (&**self.host, Lineage::default());
        self.scan(opened, &mut lineage)?;
        let (start, mut quiet_scans) = (Instant::now(), 0);
        while quiet_scans < lineage.quiet_scans_needed() {
            if lineage.is_blind() || start.elapsed() > LONGEST_CHASE {
                opened.has_gaps = quiet_scans == 0;
                break;
            }
            let settled = lineage.find_settled(host);
            opened.read_forks(&mut lineage);
            lineage.trust(&settled);
            let is_expecting = lineage.is_expecting();
            let has_news = self.scan(opened, &mut lineage)?;
            opened.may_repeat |= has_news;
            quiet_scans = if has_news || is_expecting { 0 } else { quiet_scans + 1 };
            if is_expecting && !has_news {
                thread::sleep(SCAN_PAUSE);
            }
        }
        Ok(())
    }

    /// Attaches to the threads that may lack events. False if there are none.
    fn scan(&self, opened: &mut Opened, lineage: &mut Lineage) -> Result<bool, Failure> {
        let (host, mut has_news) = (&**self.host, false);
        let threads = self.target.threads(host);
        opened.read_forks(lineage);
        // The newest are the likeliest to be gone soon.
        for &tid in threads.iter().rev() {
            if lineage.is_in_doubt(tid) {
                has_news = true;
                let name = running::name_of(host, tid);
                let is_alive = self.open_thread(opened, tid)?;
                let is_settled = is_alive && is_asleep(host, tid);
                opened.read_forks(lineage);
                name.inspect(|(pid, name)| opened.name_thread(*pid, tid, name, lineage.newest()));
                lineage.note_attached(tid, is_alive);
                lineage.trust(is_settled.then_some(tid).as_slice());
            }
        }
        lineage.forget_others(&threads);
        Ok(has_news)
    }
}

impl Opened {
    /// The thread may be gone by the time of the snapshot, and have passed its name on. The name is dated after
    /// the thread's fork, whose parent may have none.
    fn name_thread(&mut self, pid: i32, tid: i32, name: &[u8], time: u64) {
        let (comm, trailer) =
            (Comm { pid, tid, name, is_exec: false }, SampleId { pid, tid, time, ..Default::default() });
        let attr = &self.plan.groups[0].events[0].attr;
        let _ = Sideband::Comm(comm).write(&trailer, attr, ByteOrder::NATIVE, &mut self.early);
    }

    /// Empties the rings. Samples are left out, so that every thread's begin at the same moment.
    fn read_forks(&mut self, lineage: &mut Lineage) {
        let start = self.early.len();
        let end = self.rings.iter_mut().fold(start, |at, ring| ring.drain(&mut self.early, at));
        let kept =
            duplicates::retain(&mut self.early[start..end], |record| record.kind != RecordType::SAMPLE);
        self.early.truncate(start + kept);
        lineage.note(&self.early[start..]);
    }
}
