//! Follows the switch records as they leave the rings, and looks at the threads that stay blocked.
//!
//! A look only reads procfs and memory. It can sleep on the thread's locks, so it has a thread of its own.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ferf_abi::{Attr, ByteOrder, Event, EventSet, Records, SampleId, Sideband};
use ferf_host::{Control, Errno, Host, clock_now, machine};
use foldhash::HashMap;

use super::brake::Brake;
use super::note::{self, Note, Seen};
use super::{SWITCH_EVENT, Waiting};
use crate::target::threads_of;
use crate::{Remote, Target};

/// How often the rings are read when looks are the only source of stacks, and when they are not.
const QUICK_PASS: Duration = Duration::from_millis(2);
const SLOW_PASS: Duration = Duration::from_millis(20);
/// Nanoseconds after which a wait is looked at even so, in case the sample of its switch was dropped.
const PATIENCE: u64 = 50_000_000;
/// Nanoseconds between notes of the time, and between looks at every thread while records are being lost.
const CLOCK_INTERVAL: u64 = 20_000_000;
const LOSS_INTERVAL: u64 = 50_000_000;

/// A process and one of its threads.
type Thread = (i32, i32);

/// What the looking thread shares.
struct Shared {
    host: Arc<dyn Host>,
    waiting: Waiting,
    attr: Attr,
    notes: Mutex<Vec<u8>>,
}

/// A thread's newest record.
struct Latest {
    pid: i32,
    time: u64,
    is_due_a_look: bool,
}

pub(crate) struct Watch {
    shared: Arc<Shared>,
    events: EventSet,
    threads: HashMap<i32, Latest>,
    /// The time of each ring's newest record.
    newest: Vec<u64>,
    /// Present while the kernel may sample switches.
    remote: Option<Remote>,
    brake: Brake,
    begins_at: u64,
    has_loss: bool,
    next_clock: u64,
    next_sweep: u64,
    looks: Option<SyncSender<Vec<Thread>>>,
}

impl Watch {
    /// Adds the event of the notes to `events`, which end with the one that samples switches.
    pub fn new(
        host: Arc<dyn Host>,
        waiting: Waiting,
        target: &Target,
        remote: Remote,
        events: &mut Vec<Event>,
    ) -> Self {
        let remote = events.last().is_some_and(super::samples_switches).then_some(remote);
        let event = note::event(waiting.pointers);
        let shared = Arc::new(Shared { host, waiting, attr: event.attr.clone(), notes: Mutex::default() });
        events.push(event);
        let mut threads = HashMap::default();
        for (pid, tid) in present_threads(&*shared.host, target) {
            shared.note(Note::Present, (pid, tid), 0, None);
            threads.insert(tid, Latest { pid, time: 0, is_due_a_look: true });
        }
        let events = EventSet::new(events.clone());
        Self {
            shared,
            events,
            threads,
            newest: Vec::new(),
            remote,
            brake: Brake::default(),
            begins_at: 0,
            has_loss: false,
            next_clock: 0,
            next_sweep: 0,
            looks: None,
        }
    }

    /// Begins the accounts after `delay`. The looking thread ends when this is dropped.
    pub fn start(&mut self, delay: Duration) -> io::Result<()> {
        self.begins_at = self.shared.now().saturating_add(delay.as_nanos().try_into().unwrap_or(u64::MAX));
        self.next_clock = self.begins_at;
        self.note_clock();
        let (shared, (looks, wanted)) = (self.shared.clone(), mpsc::sync_channel(1));
        std::thread::Builder::new().name("ferf-waits".into()).spawn(move || shared.serve(&wanted))?;
        self.looks = Some(looks);
        Ok(())
    }

    /// Makes the next pass note the time, which ends the waits that are still going.
    pub fn stop(&mut self) {
        (self.next_clock, self.looks, self.remote) = (0, None, None);
    }

    fn samples_switches(&self) -> bool {
        self.remote.is_some() && !self.brake.is_on
    }

    pub fn longest_sleep(&self) -> Duration {
        if self.samples_switches() { SLOW_PASS } else { QUICK_PASS }
    }

    /// Takes in records from one ring. Those of another may be newer.
    pub fn observe(&mut self, ring: usize, records: &[u8]) {
        self.newest.resize(self.newest.len().max(ring + 1), 0);
        let (mut switches, mut has_loss) = (0, false);
        for (_, record) in Records::new(records, ByteOrder::NATIVE) {
            let time = self.events.time(&record);
            let previous = std::mem::replace(&mut self.newest[ring], time);
            match Sideband::parse(&record) {
                Ok(Some(Sideband::Switch(switch))) => {
                    switches += u64::from(switch.is_out);
                    let Ok((_, SampleId { pid, tid: tid @ 1.., .. })) = self.events.sample_id(&record) else {
                        continue;
                    };
                    if self.threads.get(&tid).is_none_or(|latest| latest.time <= time) {
                        let is_due_a_look = switch.is_out && !switch.is_preempted;
                        self.threads.insert(tid, Latest { pid, time, is_due_a_look });
                    }
                }
                Ok(Some(Sideband::Exit(task))) => drop(self.threads.remove(&task.tid)),
                Ok(Some(Sideband::Lost { .. })) => {
                    has_loss = true;
                    Note::Loss.write(
                        &self.shared.attr,
                        (-1, -1),
                        (previous, time),
                        None,
                        &mut self.shared.notes(),
                    );
                }
                _ => {}
            }
        }
        self.has_loss |= has_loss;
        self.brake.count(ring, switches, has_loss);
    }

    /// Ends a pass over the rings: asks for looks, and returns the notes that are ready.
    pub fn finish_pass(&mut self) -> Vec<u8> {
        let now = self.shared.now();
        if let Some(remote) = self.remote.as_ref().filter(|_| now >= self.begins_at && self.brake.update(now))
        {
            // If this fails, the rings overflow, and that is reported.
            let _ = remote.control(
                Some(SWITCH_EVENT),
                if self.brake.is_on { Control::Disable } else { Control::Enable },
            );
        }
        if self.has_loss && now >= self.next_sweep {
            (self.has_loss, self.next_sweep) = (false, now + LOSS_INTERVAL);
            self.threads.values_mut().for_each(|latest| latest.is_due_a_look = true);
        }
        let blocked_by = now.saturating_sub(if self.samples_switches() { PATIENCE } else { 0 });
        let is_due = |latest: &Latest| latest.is_due_a_look && latest.time <= blocked_by;
        let due: Vec<_> = self
            .threads
            .iter()
            .filter(|(_, latest)| is_due(latest))
            .map(|(&tid, latest)| (latest.pid, tid))
            .collect();
        if !due.is_empty() && self.looks.as_ref().is_some_and(|looks| looks.try_send(due).is_ok()) {
            self.threads.values_mut().for_each(|latest| latest.is_due_a_look &= !is_due(latest));
        }
        self.note_clock();
        std::mem::take(&mut self.shared.notes())
    }

    fn note_clock(&mut self) {
        let now = self.shared.now();
        if now >= self.next_clock {
            self.next_clock = now + CLOCK_INTERVAL;
            self.shared.note(Note::Clock, (-1, -1), now, None);
        }
    }
}

fn present_threads(host: &dyn Host, target: &Target) -> Vec<Thread> {
    let process = |id: &i32| {
        let status = host.text(&format!("/proc/{id}/status"))?;
        Some((machine::field(&status, "Tgid")?.parse().ok()?, *id))
    };
    let pids = match target {
        Target::Command(_) => Vec::new(),
        Target::Threads(tids) => return tids.iter().filter_map(process).collect(),
        Target::Processes(ids) => ids.iter().filter_map(process).map(|(pid, _)| pid).collect(),
        Target::Cpus { .. } => machine::ids_in(host, "/proc"),
    };
    pids.into_iter().flat_map(|pid| threads_of(host, pid).into_iter().map(move |tid| (pid, tid))).collect()
}

impl Shared {
    fn now(&self) -> u64 {
        clock_now(self.waiting.clock).map_or(0, |(now, _)| now)
    }

    fn notes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, note: Note, thread: Thread, began: u64, seen: Option<Seen<'_>>) {
        // With the time taken under the lock, no note is older than the pass before its own.
        let mut notes = self.notes();
        note.write(&self.attr, thread, (began, self.now()), seen, &mut notes);
    }

    fn serve(&self, wanted: &Receiver<Vec<Thread>>) {
        let mut stack = vec![0; note::STACK_BYTES];
        wanted.iter().flatten().for_each(|thread| self.look(thread, &mut stack));
    }

    fn look(&self, thread @ (pid, tid): Thread, stack: &mut [u8]) {
        let (began, folder) = (self.now(), format!("/proc/{pid}/task/{tid}"));
        let call = self.host.text(&format!("{folder}/syscall"));
        if call.as_deref() == Some("running") {
            return;
        }
        if let Some([sp, ip]) = call.as_deref().and_then(pointers) {
            let registers = [(self.waiting.pointers[0], sp), (self.waiting.pointers[1], ip)];
            let len = self.host.read_memory(tid, sp, stack).unwrap_or(0);
            return self.note(Note::Blocked, thread, began, Some(Seen { registers, stack: &stack[..len] }));
        }
        // Anyone may read a thread's state, which follows its name in brackets.
        match self.host.read(&format!("{folder}/stat")) {
            Ok(stat) => match stat.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.get(1)) {
                Some(b'R') | None => {}
                Some(b'Z' | b'X') => self.note(Note::Gone, thread, began, None),
                Some(_) => self.note(Note::Blocked, thread, began, None),
            },
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::SRCH)) => {
                // procfs can also hide a process, or number it otherwise; the system call is not deceived.
                if self.host.read_memory(tid, 0, &mut [0]) == Err(Errno::SRCH) {
                    self.note(Note::Gone, thread, began, None);
                }
            }
            Err(_) => {}
        }
    }
}

/// The stack pointer and the instruction pointer that end a `syscall` file. Kernel threads have zeros.
fn pointers(line: &str) -> Option<[u64; 2]> {
    let mut words = line.rsplit(' ').map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let (ip, sp) = (words.next()??, words.next()??);
    (sp != 0 && ip != 0).then_some([sp, ip])
}
