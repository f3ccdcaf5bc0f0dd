//! A live recording, as a source of records.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferf_abi::auxtrace::{PARTIAL, TRUNCATED};
use ferf_abi::live::LiveStacks;
use ferf_abi::{AttrFlags, ByteOrder, Chunk, Damage, Description, EventSet, RecordType, Sideband, Source};
use ferf_events::Plan;
use ferf_host::{Control, Errno, Host, Stop, machine};

use crate::bpf::BpfEvents;
use crate::build_ids::{MappingWatcher, stamp};
use crate::calls::Gaps;
use crate::drain::{Drain, Queue};
use crate::duplicates::Duplicates;
use crate::lookout::{Lookout, StackPointer};
use crate::opened::Opened;
use crate::running::Snapshot;
use crate::waiting::{Waiting, Watch};
use crate::{BuildIds, Cuts, Error, Remote, SystemCalls, Target, Tracing, rings};

const SMALLEST_QUEUE: u64 = 64 << 20;
/// More would keep the memory of a stall long after it.
const SPARE_BUFFERS: usize = 16;

/// How a session runs.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Whether new threads and children are followed.
    pub inherits: bool,
    /// A ring for each thread, not each CPU. Nothing can be inherited then.
    pub is_per_thread: bool,
    /// The size of each ring, if not one that suits the events.
    pub ring_bytes: Option<usize>,
    /// How much may wait for a slow reader before samples are dropped, if not a second's worth or so.
    pub queue_bytes: Option<usize>,
    /// How long after the start sampling begins; [`Duration::MAX`] leaves it to the [`Remote`]. It needs a
    /// plan with separate side-band.
    pub delay: Duration,
    /// When to mark a cut among the records.
    pub cuts: Cuts,
    /// Supplies the build ids of the kernel and its modules.
    pub build_ids: Option<BuildIds>,
    /// The ELF machine number by which sampled registers are to be read.
    pub elf_machine: Option<u16>,
    /// Whether to follow waiting threads. It needs [`crate::waiting::add_switch_event`].
    pub waiting: Option<Waiting>,
    /// How to keep the trace, if the plan has a tracer.
    pub tracing: Tracing,
    /// Whether to describe the machine's BPF programs, if the kernel is sampled and lets this user read them.
    pub follows_bpf: bool,
    /// How to trace system calls, if the plan has their tracepoints.
    pub system_calls: Option<SystemCalls>,
    /// Whether samples of this process are dropped, where whole CPUs are watched.
    pub hides_own_samples: bool,
}

/// What has been delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Samples.
    pub samples: u64,
    /// The times of the first and the last of them.
    pub sample_times: Option<(u64, u64)>,
    /// Losses that were reported as they happened: those of full rings, and of the queue.
    pub lost_in_passing: u64,
    lost_in_all: u64,
    /// Bytes of hardware trace.
    pub trace_bytes: u64,
    /// The places at which some of it is missing.
    pub trace_gaps: u64,
}

impl Totals {
    /// Samples that found no room, in a ring or in the queue.
    pub fn lost(&self) -> u64 {
        // Old kernels keep no total, and no kernel reports a loss until it has room again.
        self.lost_in_passing.max(self.lost_in_all)
    }
}

/// Open events, whose records can be read until the [`Stop`] is raised or the attached tasks have exited.
pub struct Session {
    description: Description,
    notices: Vec<String>,
    totals: Totals,
    watcher: Option<MappingWatcher>,
    /// Until the start; and whether the kernel enables the events by itself, at an exec.
    idle: Option<(Drain, bool)>,
    delay: Duration,
    thread: Option<JoinHandle<Result<(), Errno>>>,
    stop: Stop,
    first: Option<Vec<u8>>,
    chunks: Receiver<Chunk>,
    spare_buffers: SyncSender<Vec<u8>>,
    waiting: Arc<AtomicUsize>,
    offset: u64,
}

impl Session {
    /// Opens a plan that [`ferf_events::Sampling`] has prepared, and notes what is already running.
    pub fn open(
        host: Arc<dyn Host>,
        mut plan: Plan,
        target: &Target,
        options: &Options,
        stop: Stop,
    ) -> Result<Self, Error> {
        let mut notices = Vec::new();
        let tracing_data = plan.tracing_data(&*host).map_err(|error| Error(error.to_string()))?;
        let bpf = options.follows_bpf.then(|| BpfEvents::open(&host, &mut plan)).flatten();
        let mut opened = Opened::open(&host, plan, target, options, &mut notices)?;
        let mut events = opened.describe();
        let watch = options
            .waiting
            .map(|waiting| Watch::new(host.clone(), waiting, target, opened.remote(), &mut events));
        let mut programs = Vec::new();
        let bpf = bpf.map(|bpf| bpf.watch(&mut events, &mut programs)).transpose();
        let bpf =
            bpf.map_err(|error| Error(format!("cannot follow BPF programs: {error}; try --no-bpf-event")))?;
        if let Some(calls) = &options.system_calls {
            notices.extend(calls.copy_strings(&host, &mut opened, target, options, &mut events).err());
        }
        let events = EventSet::new(events);
        let ring_bytes = opened.rings.pages * host.page_size();
        let gaps = options.system_calls.as_ref().map(|_| Gaps::new(events.clone(), ring_bytes));
        let mut first = opened.traces.describe(&*host, &opened.plan, target, &mut notices);
        first.extend(snapshot(&*host, &events, target, options, &mut notices));
        first.append(&mut programs);
        first.append(&mut opened.early);
        let mut said = foldhash::HashSet::default();
        notices.retain(|notice| said.insert(notice.clone()));

        let ((sender, chunks), (spare_buffers, spares)) =
            (mpsc::channel(), mpsc::sync_channel(SPARE_BUFFERS));
        let waiting = Arc::<AtomicUsize>::default();
        let queue = Queue {
            chunks: sender,
            spare_buffers: spares,
            waiting: waiting.clone(),
            limit: options.queue_bytes.unwrap_or_else(|| queue_limit(&*host, &opened.plan)),
            dropped: vec![0; events.len()],
            events: events.clone(),
            lookout: None,
            marks_gaps: gaps.is_some(),
        };
        let duplicates = opened.may_repeat.then(|| Duplicates::new(events.clone()));
        let (ends_with_threads, cuts) = (target.is_attached(), options.cuts.clone());
        let drain = Drain {
            host,
            opened,
            stop: stop.clone(),
            queue,
            watch,
            bpf,
            inbox: None,
            ends_with_threads,
            duplicates,
            gaps,
            hidden_pid: (options.hides_own_samples && matches!(target, Target::Cpus { .. }))
                .then(|| std::process::id() as i32),
            cuts,
            last_exec: Instant::now(),
            batch: Default::default(),
        };
        let [hostname, os_release, arch] = machine::uname().map(Some);
        Ok(Self {
            description: Description {
                order: ByteOrder::NATIVE,
                events,
                hostname,
                os_release,
                arch,
                elf_machine: options.elf_machine,
                tracing_data,
                ..Default::default()
            },
            notices,
            totals: Totals::default(),
            watcher: None,
            idle: Some((drain, matches!(target, Target::Command(_)))),
            delay: options.delay,
            thread: None,
            stop,
            first: Some(first),
            chunks,
            spare_buffers,
            waiting,
            offset: 0,
        })
    }

    /// What the user should know about how the events differ from what was asked.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The means to pause the events, if the session has not started. The plan needs separate side-band.
    pub fn remote(&self) -> Option<Remote> {
        self.idle.as_ref().map(|(drain, _)| drain.opened.remote())
    }

    /// The means to add records, which must be asked for before [`Self::start`].
    pub fn inbox(&mut self) -> crate::Inbox {
        self.idle.as_mut().map(|(drain, _)| drain.inbox.get_or_insert_default().clone()).unwrap_or_default()
    }

    /// Shows `watcher` every mapping of code that [`Source::fill`] delivers from now on.
    pub fn watch_mappings(&mut self, watcher: MappingWatcher) {
        self.watcher = Some(watcher);
    }

    /// Arranges for stacks that outgrow their copies to be read from the running threads. It must precede
    /// [`Self::start`], and needs events that name their clock.
    pub fn observe_stacks(&mut self, stack_pointer: StackPointer) -> io::Result<Option<LiveStacks>> {
        let Some((drain, _)) = &mut self.idle else { return Ok(None) };
        let live;
        (drain.queue.lookout, live) =
            Lookout::start(&drain.host, &self.description.events, stack_pointer)?.unzip();
        Ok(live)
    }

    /// Starts the events and the thread that reads their rings. A held command should be released next.
    pub fn start(&mut self) -> io::Result<()> {
        let Some((mut drain, starts_at_exec)) = self.idle.take() else { return Ok(()) };
        let enable_at = Instant::now().checked_add(self.delay).filter(|_| !self.delay.is_zero());
        *drain.opened.traces.intent.lock() = self.delay.is_zero();
        if self.delay.is_zero() && !starts_at_exec {
            drain.opened.control(Control::Enable)?;
        }
        drain.watch.as_mut().map_or(Ok(()), |watch| watch.start(self.delay))?;
        self.thread =
            Some(thread::Builder::new().name("ferf-rings".into()).spawn(move || drain.run(enable_at))?);
        Ok(())
    }

    /// What [`Source::fill`] has delivered so far.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Counts a chunk's samples and losses, and completes its mappings.
    fn inspect(&mut self, chunk: &mut Chunk) {
        let (events, totals) = (&self.description.events, &mut self.totals);
        let mut stamped = Vec::new();
        totals.trace_bytes += chunk.trace.len() as u64;
        for (offset, record) in chunk.records(ByteOrder::NATIVE) {
            match record.kind {
                RecordType::SAMPLE => {
                    let time = events.time(&record);
                    let (first, last) = totals.sample_times.unwrap_or((time, time));
                    totals.sample_times = Some((first.min(time), last.max(time)));
                    totals.samples += 1;
                }
                RecordType::MMAP2 => {
                    if let (Some(watcher), Ok((event, trailer))) =
                        (&mut self.watcher, events.sample_id(&record))
                    {
                        stamped.extend(
                            stamp(watcher, &record, &trailer, &events[event].attr).map(|new| (offset, new)),
                        );
                    }
                }
                _ => match Sideband::parse(&record) {
                    Ok(Some(Sideband::Lost { lost, .. })) => totals.lost_in_passing += lost,
                    Ok(Some(Sideband::LostSamples { lost })) => totals.lost_in_all += lost,
                    Ok(Some(Sideband::Aux { flags, .. })) if flags & (TRUNCATED | PARTIAL) != 0 => {
                        totals.trace_gaps += 1
                    }
                    _ => {}
                },
            }
        }
        for (offset, record) in stamped {
            chunk.buffer[chunk.filled.start + offset..][..record.len()].copy_from_slice(&record);
        }
    }

    fn damage(&self, error: io::Error) -> Damage {
        Damage { offset: self.offset, cause: format!("cannot control the events: {error}") }
    }
}

impl Source for Session {
    fn description(&self) -> &Description {
        &self.description
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        self.start().map_err(|error| self.damage(error))?;
        let next = if let Some(buffer) = self.first.take() {
            Chunk::from(buffer)
        } else if let Ok(next) = self.chunks.recv() {
            self.waiting.fetch_sub(next.filled.len() + next.trace.len(), Ordering::Relaxed);
            next
        } else {
            let ending = self.thread.take().map_or(Ok(Ok(())), JoinHandle::join);
            let ending = ending.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            return ending.map(|()| false).map_err(|errno| self.damage(errno.into()));
        };
        let _ = self.spare_buffers.try_send(std::mem::replace(chunk, next).buffer);
        chunk.offset = self.offset;
        self.offset += chunk.filled.len() as u64;
        self.inspect(chunk);
        Ok(true)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop.raise();
        self.thread.take().map(JoinHandle::join);
    }
}

fn snapshot(
    host: &dyn Host,
    events: &EventSet,
    target: &Target,
    options: &Options,
    notices: &mut Vec<String>,
) -> Vec<u8> {
    let has_data_mappings = events.iter().any(|event| event.attr.flags.contains(AttrFlags::MMAP_DATA));
    let first_attr = &events[0].attr;
    let mut snapshot =
        Snapshot { host, first_attr, has_data_mappings, build_ids: options.build_ids, out: Vec::new() };
    let samples_kernel = events.iter().any(|event| !event.attr.flags.contains(AttrFlags::EXCLUDE_KERNEL));
    if samples_kernel && !snapshot.kernel() {
        let remedy = ferf_events::Privilege::of(host).address_remedy(host);
        notices.push(format!("the kernel hides its addresses, so its samples will have no names; {remedy}"));
    }
    snapshot.tasks(target);
    snapshot.out
}

/// A little over a second of every CPU's samples, within a quarter of the memory.
fn queue_limit(host: &dyn Host, plan: &Plan) -> usize {
    let flow = rings::bytes_per_second(plan).saturating_mul(machine::online_cpus(host).len() as u64);
    let affordable = machine::memory_kib(host).unwrap_or(0) * 1024 / 4;
    flow.saturating_add(flow / 4).min(affordable).max(SMALLEST_QUEUE).min(isize::MAX as u64 / 2) as usize
}
