//! Puts a session's records in time order, and replaces its switches and notes with samples of waiting.

use std::collections::BTreeMap;
use std::ops::Range;

use ferf_abi::{
    AttrFlags, ByteOrder, Event, EventSet, Record, RecordType, Records, Sample, SampleId, Sideband,
    ThreadState,
};
use foldhash::HashMap;

use super::account::Account;
use super::note::Note;
use super::output::{Mode, Output};

const ORDER: ByteOrder = ByteOrder::NATIVE;
/// Nanoseconds for which waits with the same stack are added up before they are written.
const INTERVAL: u64 = 80_000_000;
/// A wait that goes on is written in pieces of at least this. Until the first, a look can still find its stack.
const PIECE: u64 = 150_000_000;
/// How long after its exit a thread may still switch, in the records of whole CPUs.
const AFTERLIFE: u64 = 10_000_000_000;

/// How much of the blocked time has stacks, and why not all.
#[derive(Clone, Copy, Debug)]
pub struct Coverage {
    /// The share that has them, from 0 to 1.
    pub share: f64,
    /// Whether the kernel was willing to sample switches.
    pub has_switch_samples: bool,
    /// Whether some blocked thread's registers could not be read.
    pub has_refused_looks: bool,
}

/// The accounts of all threads.
pub struct Ledger {
    live: EventSet,
    output: Output,
    /// Whether switch records are wanted in the recording.
    keeps_switches: bool,
    /// Whether a new thread is among those recorded.
    follows_forks: bool,
    /// The usual nanoseconds between a thread's samples.
    period: u64,
    /// Records that wait for their round to be certain: their bytes, and each one's time and place there.
    held: (Vec<u8>, Vec<(u64, Range<usize>)>),
    newest: u64,
    newest_at_last_round: u64,
    accounts: BTreeMap<i32, Account>,
    exited: HashMap<i32, u64>,
    has_refused_looks: bool,
    /// When the sums are next written, once the recording has begun.
    next_writing: Option<u64>,
    /// The time of a [`crate::CUT`] that is yet to be passed on.
    cut: Option<u64>,
}

impl Ledger {
    /// `events` are those of a session that follows waiting, with call chains in place of stack copies.
    /// `gap` is the call chain entry that stands for unknown frames.
    pub fn new(events: &[Event], mode: Mode, gap: u64, keeps_switches: bool, is_system_wide: bool) -> Self {
        let first = &events[0].attr;
        let is_frequency = first.flags.contains(AttrFlags::FREQ);
        Self {
            live: EventSet::new(events.to_vec()),
            output: Output::new(events, mode, gap),
            keeps_switches,
            follows_forks: is_system_wide || first.flags.contains(AttrFlags::INHERIT),
            period: if is_frequency {
                1_000_000_000 / first.sample_period.max(1)
            } else {
                first.sample_period
            },
            held: Default::default(),
            newest: 0,
            newest_at_last_round: 0,
            accounts: BTreeMap::new(),
            exited: HashMap::default(),
            has_refused_looks: false,
            next_writing: None,
            cut: None,
        }
    }

    /// The events of the recording.
    pub fn events(&self) -> &[Event] {
        &self.output.events
    }

    /// The number of samples given out, and the times of the first and the last.
    pub fn samples(&self) -> (u64, Option<(u64, u64)>) {
        (self.output.samples, self.output.times)
    }

    /// How well the waits given out are covered by stacks, if there were any.
    pub fn coverage(&self) -> Option<Coverage> {
        let (all, unknown) = self.output.blocked;
        (all > 0).then(|| Coverage {
            share: 1.0 - unknown as f64 / all as f64,
            has_switch_samples: super::samples_switches(&self.live[self.live.len() - 2]),
            has_refused_looks: self.has_refused_looks,
        })
    }

    /// Takes whole records, and returns those that are ready to be stored.
    pub fn pass(&mut self, records: &[u8]) -> Vec<u8> {
        for (_, record) in Records::new(records, ORDER) {
            let time = self.live.time(&record);
            if record.kind == RecordType::FINISHED_ROUND {
                let certain = std::mem::replace(&mut self.newest_at_last_round, self.newest);
                self.cut = self.cut.or((record.misc == crate::CUT).then_some(self.newest));
                self.release(certain);
            } else if time == 0 {
                self.output.records.extend_from_slice(record.bytes);
            } else {
                let (bytes, places) = &mut self.held;
                places.push((time, bytes.len()..bytes.len() + record.bytes.len()));
                bytes.extend_from_slice(record.bytes);
                self.newest = self.newest.max(time);
            }
        }
        std::mem::take(&mut self.output.records)
    }

    /// Closes every account at the end of the recording, and returns the last records.
    pub fn finish(&mut self) -> Vec<u8> {
        self.release(u64::MAX);
        while let Some(&tid) = self.accounts.keys().next() {
            self.close(tid, self.newest);
        }
        std::mem::take(&mut self.output.records)
    }

    fn release(&mut self, certain: u64) {
        let (bytes, mut places) = std::mem::take(&mut self.held);
        places.sort_by_key(|(time, _)| *time);
        for (time, place) in places {
            if time > certain {
                let (kept, places) = &mut self.held;
                places.push((time, kept.len()..kept.len() + place.len()));
                kept.extend_from_slice(&bytes[place]);
            } else if let Ok(record) = Record::parse(&bytes[place], ORDER) {
                if self.next_writing.is_some_and(|next| next <= time) {
                    self.write_sums(time);
                }
                let is_kept = if record.kind == RecordType::SAMPLE {
                    self.sample(&record)
                } else {
                    self.sideband(&record)
                };
                if is_kept {
                    self.output.records.extend_from_slice(record.bytes);
                }
            }
        }
    }

    /// Ends a round only here, since a sum is as old as its last part.
    fn write_sums(&mut self, time: u64) {
        for (&tid, account) in &mut self.accounts {
            account.settle(time, PIECE, self.period.saturating_mul(2));
            self.output.write_sums(tid, account);
        }
        self.exited.retain(|_, exit| time.saturating_sub(*exit) < AFTERLIFE);
        self.next_writing = Some(time + INTERVAL);
        let misc = self.cut.take_if(|cut| *cut <= time).map_or(0, |_| crate::CUT);
        let _ = Record::write(&mut self.output.records, ORDER, RecordType::FINISHED_ROUND, misc, |_| {});
    }

    /// The account of a thread that has just shown itself. The idle task has none.
    fn account(&mut self, pid: i32, tid: i32, cpu: i32, time: u64) -> Option<&mut Account> {
        if tid <= 0 || self.exited.contains_key(&tid) {
            return None;
        }
        let account =
            self.accounts.entry(tid).or_insert_with(|| Account::new(pid, ThreadState::Unknown, time));
        account.cpu = if cpu < 0 { account.cpu } else { cpu };
        Some(account)
    }

    fn close(&mut self, tid: i32, time: u64) {
        self.exited.insert(tid, time);
        if let Some(mut account) = self.accounts.remove(&tid).filter(|_| self.next_writing.is_some()) {
            account.settle(time, 0, 0);
            self.output.write_sums(tid, &mut account);
        }
    }

    fn write_sums_of(&mut self, tid: i32) {
        if let Some(account) = self.accounts.get_mut(&tid).filter(|_| self.next_writing.is_some()) {
            self.output.write_sums(tid, account);
        }
    }

    /// Returns whether the record is stored as it is.
    fn sample(&mut self, record: &Record<'_>) -> bool {
        let Ok((event, sample)) = self.live.sample(record) else { return true };
        let Sample { pid, tid, cpu, time, .. } = sample;
        let (has_begun, switches, period) = (self.next_writing.is_some(), self.live.len() - 2, self.period);
        if event > switches {
            self.note(&sample);
        } else if event == switches {
            self.account(pid, tid, cpu, time).into_iter().for_each(|account| {
                account.leaving.clear();
                account.leaving.extend(sample.callchain.iter());
            });
        } else if self.output.mode != Mode::Wall {
            self.output.count(time);
            return true;
        } else if let Some(account) = self.account(pid, tid, cpu, time).filter(|_| has_begun) {
            let period = account.sample(period, time);
            self.output.write(Sample { period, ..sample });
        }
        false
    }

    fn note(&mut self, sample: &Sample<'_>) {
        let Sample { pid, tid, time, period, .. } = *sample;
        let began = time.saturating_sub(period);
        match Note::of(sample) {
            Some(Note::Clock) if self.next_writing.is_none() => {
                self.accounts.values_mut().for_each(|account| account.begin(time));
                self.next_writing = Some(time + INTERVAL);
            }
            Some(Note::Present) => drop(self.account(pid, tid, -1, time)),
            Some(Note::Blocked) => {
                self.has_refused_looks |= sample.callchain.is_empty();
                if let Some(account) = self.accounts.get_mut(&tid) {
                    account.found_blocked(began, sample.callchain.iter().collect());
                }
            }
            Some(Note::Loss) => self.accounts.values_mut().for_each(|account| account.doubt(began, time)),
            Some(Note::Gone) => self.close(tid, time),
            _ => {}
        }
    }

    /// Returns whether the record is stored.
    fn sideband(&mut self, record: &Record<'_>) -> bool {
        let (Ok(Some(sideband)), Ok((_, id))) = (Sideband::parse(record), self.live.sample_id(record)) else {
            return true;
        };
        let SampleId { pid, tid, cpu, time, .. } = id;
        match sideband {
            Sideband::Switch(switch) => {
                self.switch(switch.is_out, switch.is_preempted, id);
                return self.keeps_switches;
            }
            Sideband::Fork(task) if self.follows_forks && task.tid > 0 => {
                self.close(task.tid, time);
                self.exited.remove(&task.tid);
                self.accounts.insert(task.tid, Account::new(task.pid, ThreadState::Preempted, time));
            }
            Sideband::Exit(task) => self.close(task.tid, time),
            Sideband::Comm(comm) => {
                if comm.is_exec {
                    self.exec(pid, time);
                    self.account(pid, tid, cpu, time).into_iter().for_each(|account| account.run_until(time));
                }
                self.write_sums_of(comm.tid);
            }
            _ => {}
        }
        true
    }

    fn switch(&mut self, is_out: bool, is_preempted: bool, SampleId { pid, tid, cpu, time, .. }: SampleId) {
        let threshold = if let Mode::OffCpu { threshold } = self.output.mode { threshold } else { u64::MAX };
        let Some(account) = self.account(pid, tid, cpu, time) else { return };
        if is_out {
            return account.switch_out(is_preempted, time);
        }
        if account.blocked_for(time) < threshold {
            return account.switch_in(time);
        }
        self.write_sums_of(tid);
        self.accounts.entry(tid).and_modify(|account| account.switch_in(time));
        self.write_sums_of(tid);
    }

    /// Whichever thread calls exec goes on under the process's id, with no record of its old id's end.
    fn exec(&mut self, pid: i32, time: u64) {
        let others = self.accounts.iter().filter(|&(&tid, account)| account.pid == pid && tid != pid);
        others.map(|(&tid, _)| tid).collect::<Vec<_>>().into_iter().for_each(|tid| self.close(tid, time));
        self.exited.remove(&pid);
    }
}
