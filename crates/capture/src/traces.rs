//! The AUX rings of a session, read as they fill or in snapshots.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ferf_abi::auxtrace::{AuxTrace, PtInfo, SwitchSource};
use ferf_abi::{AttrFlags, ByteOrder, Chunk};
use ferf_events::Plan;
use ferf_events::pt::{self, Capabilities};
use ferf_host::{AuxMemory, Control, Errno, Handle, Host};

use crate::remote::{Instance, control_all};
use crate::rings::Place;
use crate::{Target, limits};

const USUAL_RING: usize = 4 << 20;
/// The kernel's driver needs a page to write while another is read.
const FEWEST_PAGES: usize = 2;
/// The packet at which a decoder can start.
const PSB: [u8; 16] = *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
/// How much of a snapshot's end is kept, to see whether it is still there at the next. It spans several
/// time stamps, which no later lap repeats.
const WITNESS: usize = 64 << 10;

/// How a trace is kept.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tracing {
    /// The size of each AUX ring, if not the usual one.
    pub ring_bytes: Option<usize>,
    /// If given, the rings are overwritten, and read only at each cut.
    pub snapshots: Option<Snapshots>,
}

/// What is saved of rings that are overwritten.
#[derive(Clone, Copy, Debug, Default)]
pub struct Snapshots {
    /// The most that each takes of a ring, if not all.
    pub bytes: Option<usize>,
    /// Whether to take one at the end even if there were others.
    pub has_last: bool,
}

/// Whether the tracer is meant to be on. It is held while the tracer is switched.
#[derive(Clone, Default)]
pub(crate) struct Intent(Arc<Mutex<bool>>);

impl Intent {
    pub fn lock(&self) -> MutexGuard<'_, bool> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Lane {
    memory: Box<dyn AuxMemory>,
    writers: Vec<Weak<[Handle]>>,
    /// How much of the trace has been passed. Unseen laps of an overwritten ring count as one.
    position: u64,
    witness: Vec<u8>,
}

pub(crate) struct Traces {
    options: Tracing,
    /// The size of each ring.
    pages: usize,
    pub intent: Intent,
    lanes: BTreeMap<Place, Lane>,
    has_snapshot: bool,
}

impl Tracing {
    /// The pages that are wanted for each ring; none if the plan has no tracer.
    pub(crate) fn pages(&self, plan: &Plan, page: usize) -> usize {
        let bytes = self.ring_bytes.or(self.snapshots.and_then(|it| it.bytes)).unwrap_or(USUAL_RING);
        plan.tracer().map_or(0, |_| bytes.div_ceil(page).next_power_of_two().max(FEWEST_PAGES))
    }
}

/// Halves the AUX rings when memory is short, if they are what takes most of it.
pub(crate) fn shrink(pages: &mut usize, data_pages: usize) -> bool {
    let is_worthwhile = *pages > FEWEST_PAGES && *pages >= data_pages;
    *pages >>= u32::from(is_worthwhile);
    is_worthwhile
}

impl Traces {
    pub fn new(options: Tracing, pages: usize) -> Self {
        Self { options, pages, intent: Intent::default(), lanes: BTreeMap::new(), has_snapshot: false }
    }

    /// Asks to be woken when a quarter of a ring is full, where the kernel would wait for half.
    pub fn set_watermark(&self, plan: &mut Plan, page: usize) {
        for event in plan.events_mut().filter(|event| event.is_tracer() && self.options.snapshots.is_none()) {
            event.attr.aux_watermark = (self.pages * page / 4) as u32;
        }
    }

    /// Notes an instance of the tracer. The first at a place owns the data ring, and gets the AUX ring.
    pub fn connect(&mut self, place: Place, instance: &Instance, data_pages: usize) -> Result<(), Errno> {
        if !self.lanes.contains_key(&place) {
            let memory = instance[0].map_aux(data_pages, self.pages, self.options.snapshots.is_some())?;
            self.lanes.insert(place, Lane { memory, writers: Vec::new(), position: 0, witness: Vec::new() });
        }
        self.lanes.entry(place).and_modify(|lane| lane.writers.push(Arc::downgrade(instance)));
        Ok(())
    }

    /// The records that tell a decoder how the trace was made, if there is one.
    pub fn describe(
        &self,
        host: &dyn Host,
        plan: &Plan,
        target: &Target,
        notices: &mut Vec<String>,
    ) -> Vec<u8> {
        let (Some(tracer), Some((place, lane))) = (plan.tracer(), self.lanes.first_key_value()) else {
            return Vec::new();
        };
        let is_per_cpu = matches!(place, Place::Cpu(_));
        let has_switches = plan.events().any(|event| event.attr.flags.contains(AttrFlags::CONTEXT_SWITCH));
        let switches = match target {
            _ if !is_per_cpu || !has_switches => SwitchSource::None,
            Target::Cpus { .. } => SwitchSource::CpuWide,
            _ => SwitchSource::PerThread,
        };
        let info = PtInfo {
            conversion: lane.memory.conversion(),
            is_snapshot: self.options.snapshots.is_some(),
            is_per_cpu,
            filter: tracer.filter.clone().unwrap_or_default().into(),
            ..pt::describe(&tracer.attr, &Capabilities::of(host).unwrap_or_default(), switches)
        };
        if is_per_cpu && (info.conversion.is_none() || pt::Term::TSC.of(tracer.attr.config) == 0) {
            let cause =
                if info.conversion.is_none() { "this kernel's clock is not the TSC" } else { "tsc is off" };
            notices.push(format!("{cause}, so a decoder cannot tell threads apart; use --per-thread"));
        }
        let (page, mut records) = (host.page_size(), Vec::new());
        let wanted = self.options.pages(plan, page);
        if self.pages < wanted {
            notices.push(format!(
                "for the trace, {}",
                limits::smaller_rings(host, self.pages * page, wanted * page)
            ));
        }
        // The kernel has taken the filter, and its limit for one is a page.
        let _always_fits = info.write(ByteOrder::NATIVE, &mut records);
        records
    }

    /// Sends each ring's new trace; of overwritten rings, only at a cut. False if there was none.
    pub fn pass(&mut self, is_cut: bool, mut send: impl FnMut(Chunk)) -> bool {
        if self.lanes.is_empty() || self.options.snapshots.is_some() && !is_cut {
            return false;
        }
        let is_on = self.intent.lock();
        let mut has_sent = false;
        if self.options.snapshots.is_some() {
            // The head moves only when the tracer stops.
            self.lanes.values().for_each(|lane| lane.control(Control::Disable));
            self.has_snapshot = true;
        }
        for ((place, lane), index) in self.lanes.iter_mut().zip(0..) {
            let piece = match self.options.snapshots {
                Some(snapshots) => lane.snapshot(snapshots.bytes.unwrap_or(usize::MAX)),
                None => lane.drain(),
            };
            // The kernel turns off a tracer whose ring is full, and does not always say so.
            if *is_on && (is_cut || !piece.is_empty()) {
                lane.control(Control::Enable);
            }
            if !piece.is_empty() {
                has_sent = true;
                send(lane.announce(*place, index, piece));
            }
        }
        has_sent
    }

    /// Sends what is left once the tracer is off.
    pub fn finish(&mut self, send: impl FnMut(Chunk)) {
        let takes_last = !self.has_snapshot || self.options.snapshots.is_some_and(|it| it.has_last);
        self.pass(takes_last, send);
    }
}

impl Lane {
    fn control(&self, request: Control) {
        let instances: Vec<_> = self.writers.iter().filter_map(Weak::upgrade).collect();
        // The kernel refuses these requests only for an event that is gone.
        let _ = control_all(instances.iter().map(|instance| &instance[0]), request);
    }

    fn drain(&mut self) -> Vec<u8> {
        let head = self.memory.head();
        // A 32-bit kernel's positions wrap at 32 bits, and no ring is that large.
        let len = (head.wrapping_sub(self.position) as u32 as usize).min(self.memory.size());
        if len == 0 {
            return Vec::new();
        }
        let piece = self.memory.before(head, len);
        self.position += len as u64;
        self.memory.release(head);
        piece
    }

    /// The newest `most` bytes. Where that would repeat the last snapshot, it does so only from that one's
    /// last PSB, by which a decoder joins the two.
    fn snapshot(&mut self, most: usize) -> Vec<u8> {
        let size = self.memory.size();
        let advance = (self.memory.head().wrapping_sub(self.position) % size as u64) as usize;
        // The kernel does not count laps. One shows in the bytes before the old head, which at first are zeros.
        let kept = self.memory.before(self.position, (size - advance).min(WITNESS));
        let expected = self.witness.iter().rev().chain(std::iter::repeat(&0));
        let has_lapped = kept.iter().rev().zip(expected).any(|(now, before)| now != before);
        let fresh = advance + if has_lapped { size } else { 0 };
        if fresh == 0 {
            return Vec::new();
        }
        self.position += fresh as u64;
        self.witness = self.memory.before(self.position, size.min(WITNESS));
        let mut piece = self.memory.before(self.position, self.position.min(size.min(most) as u64) as usize);
        let repeated = &piece[..piece.len().saturating_sub(fresh)];
        piece.drain(..memchr::memmem::rfind(repeated, &PSB).unwrap_or(0));
        piece
    }

    fn announce(&self, place: Place, index: u32, trace: Vec<u8>) -> Chunk {
        let (tid, cpu) = match place {
            Place::Cpu(cpu) => (-1, cpu as i32),
            Place::Thread(tid) => (tid, -1),
        };
        let (offset, reference) = (self.position - trace.len() as u64, self.memory.counter());
        AuxTrace { size: 0, offset, reference, index, tid, cpu }.with(trace, ByteOrder::NATIVE)
    }
}
