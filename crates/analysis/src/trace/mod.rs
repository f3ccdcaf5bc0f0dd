//! An Intel Processor Trace, turned into samples that take their place among the recorded ones.
//!
//! A first pass builds the whole timeline, and a [`survey`] of the rings. Then, for each ring:
//!
//! 1. [`cutter`] reads its bytes from the file, and cuts them at PSBs;
//! 2. the threads of [`feed`] decode those pieces ahead, against [`code`], into [`steps`];
//! 3. the sequencer, in [`merge`], takes the rings' steps in time order, and [`synthesis`] makes samples of
//!    them. Only this is serial, for the sake of [`stacks`] and [`periods`], which outlast a piece.

mod code;
mod cutter;
mod feed;
mod merge;
mod periods;
mod request;
mod stacks;
mod steps;
mod survey;
mod synthesis;

use std::fs::File;
use std::sync::Arc;

use ferf_abi::auxtrace::PtInfo;
use ferf_abi::decoded::{SYNTH, Synth};
use ferf_abi::{
    Attr, AttrFlags, BranchSampleType, ByteOrder, Chunk, CpuMode, Description, Event, EventType, RecordType,
    SampleType, Source,
};
pub use ferf_intel_pt::BranchFlags;
use ferf_intel_pt::{Config, Errata};

pub(crate) use self::merge::Merger;
use self::request::Period;
pub use self::request::{BadItrace, Itrace};
pub(crate) use self::survey::Survey;
pub use self::synthesis::Traced;
pub(crate) use self::synthesis::{Decoded, DecodedBatch};

/// Bits of the tracer's `config` that the recording does not describe.
const POWER_EVENTS: u64 = 1 << 4;
const EVENT_TRACE: u64 = 1 << 31;
const NO_TNT: u64 = 1 << 55;
/// The ids of made-up events start this far above the tracer's, as perf's do.
const ID_DISTANCE: u64 = 1_000_000_000;

/// Why a recording's trace cannot be decoded.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum Undecodable {
    #[error("its trace is not an Intel Processor Trace")]
    OtherTracer,
    #[error("the description of its trace is damaged")]
    Damaged,
    #[error("it was made with notnt, so its trace lacks the conditional branches")]
    NoTnt,
    #[error("its traces are those of CPUs, whose threads only their times tell apart, so Z cannot apply")]
    NeedsTime,
}

/// The indices of the events that samples of the trace belong to.
#[derive(Debug, Default)]
struct Made {
    branches: Option<u32>,
    instructions: Option<u32>,
    cycles: Option<u32>,
    transactions: Option<u32>,
    packets: [Option<u32>; Synth::ALL.len()],
    /// For each recorded event, its copy whose samples gain a stack or last branches.
    copies: Vec<Option<usize>>,
}

/// How to decode one recording's trace. An analysis does so if this is in its [`crate::Options`].
#[derive(Debug)]
pub struct Tracer {
    file: Arc<File>,
    info: PtInfo,
    request: Itrace,
    config: Config,
    made: Made,
    /// The tracer's attr.
    attr: Attr,
    is_timeless: bool,
    kernel_start: u64,
}

impl Tracer {
    /// Reads the description of a recording's trace, which comes before any of it.
    pub fn find(source: &mut dyn Source) -> Result<Option<PtInfo>, Undecodable> {
        let (mut chunk, order) = (Chunk::default(), source.description().order);
        while source.fill(&mut chunk) == Ok(true) {
            for (_, record) in chunk.records(order) {
                match record.kind {
                    RecordType::AUXTRACE_INFO => {
                        let info = PtInfo::parse(&record).map_err(|_| Undecodable::Damaged)?;
                        return info
                            .filter(|_| order == ByteOrder::Little)
                            .ok_or(Undecodable::OtherTracer)
                            .map(Some);
                    }
                    RecordType::SAMPLE | RecordType::AUXTRACE => return Ok(None),
                    _ => {}
                }
            }
        }
        Ok(None)
    }

    /// `file` holds the records, and `cpu_id` is such as "GenuineIntel,6,78,3". Also returns the events that must
    /// be appended to the description; those with no name go by their attr's.
    pub fn new(
        description: &Description,
        info: PtInfo,
        file: Arc<File>,
        cpu_id: Option<&str>,
        request: Itrace,
    ) -> Result<(Self, Vec<Event>), Undecodable> {
        let events = &description.events;
        let tracer =
            events.iter().find(|event| event.attr.kind.0 == info.pmu_type).ok_or(Undecodable::Damaged)?;
        let attr = tracer.attr.clone();
        if attr.config & NO_TNT != 0 {
            return Err(Undecodable::NoTnt);
        }
        if request.ignores_time && info.is_per_cpu {
            return Err(Undecodable::NeedsTime);
        }
        let is_timed = info.conversion.is_some()
            && attr.config & info.tsc_mask != 0
            && events.iter().all(|event| event.attr.sample_type.contains(SampleType::TIME));
        let mut made = Self {
            file,
            config: Config::default(),
            is_timeless: !is_timed || request.ignores_time,
            kernel_start: if description.is_32_bit() { 0xc000_0000 } else { 1 << 63 },
            made: Made::default(),
            info,
            request,
            attr,
        };
        made.config = made.configure(cpu_id);
        let mut added = made.add_events(events);
        let first_id =
            events.iter().flat_map(|event| &event.ids).max().unwrap_or(&0).wrapping_add(ID_DISTANCE);
        added.iter_mut().zip(0..).for_each(|(event, index)| event.ids = vec![first_id.wrapping_add(index)]);
        Ok((made, added))
    }

    /// The index of the event that branches are samples of.
    pub fn branch_event(&self) -> Option<usize> {
        self.made.branches.map(|event| event as usize)
    }

    /// The index of the event that tells most of where the program was.
    pub fn main_event(&self) -> Option<usize> {
        self.made.branches.or(self.made.instructions).or(self.made.cycles).map(|event| event as usize)
    }

    fn configure(&self, cpu_id: Option<&str>) -> Config {
        let numbers =
            cpu_id.and_then(|id| id.strip_prefix("GenuineIntel,")).into_iter().flat_map(|id| id.split(','));
        let numbers: Vec<u32> = numbers.map_while(|number| number.parse().ok()).collect();
        let (mask, stated_ratio) = (self.info.mtc_period_mask, self.info.max_nonturbo_ratio);
        // The bus runs at 100 MHz.
        let ratio = if stated_ratio == 0 { self.ticks(1000).saturating_add(50) / 100 } else { stated_ratio };
        Config {
            errata: if let [family, model, ..] = numbers[..] {
                Errata::of_cpu(family, model)
            } else {
                Errata::default()
            },
            mtc_period: (self.attr.config & mask).checked_shr(mask.trailing_zeros()).unwrap_or(0) as u8,
            tsc_per_ctc: self.info.tsc_ctc_ratio,
            nominal_ratio: ratio as u8,
            ..Config::default()
        }
    }

    /// What the attrs of all samples of the trace share.
    fn base_attr(&self) -> Attr {
        use {AttrFlags as F, SampleType as S};
        let kept = S::ID | S::STREAM_ID | S::CPU | S::IDENTIFIER;
        let mut sample_type = self.attr.sample_type & kept | S::IP | S::TID | S::PERIOD;
        sample_type.set(S::TIME, !self.is_timeless);
        sample_type.set(S::CPU, self.info.is_per_cpu && sample_type.contains(S::CPU));
        let excludes =
            F::EXCLUDE_USER | F::EXCLUDE_KERNEL | F::EXCLUDE_HV | F::EXCLUDE_HOST | F::EXCLUDE_GUEST;
        Attr {
            kind: EventType::HARDWARE,
            sample_period: 1,
            sample_type,
            flags: self.attr.flags & (excludes | F::SAMPLE_ID_ALL),
            read_format: self.attr.read_format,
            ..Attr::default()
        }
    }

    /// Gives the samples of the trace (0), or recorded ones (1), the fields that the trace has for them.
    fn enriched(&self, mut attr: Attr, whose: usize) -> Attr {
        if self.request.stacks[whose] && !attr.has_stack_copy() {
            attr.sample_type |= SampleType::CALLCHAIN;
        }
        if self.request.last_branches[whose] && !attr.sample_type.contains(SampleType::BRANCH_STACK) {
            attr.sample_type |= SampleType::BRANCH_STACK;
            attr.branch_sample_type = BranchSampleType::HW_INDEX;
        }
        attr
    }

    fn add_events(&mut self, recorded: &[Event]) -> Vec<Event> {
        let (request, base, mut made, mut added) =
            (&self.request, self.base_attr(), Made::default(), Vec::new());
        let mut add = |is_wanted: bool, name: &str, attr: Attr| {
            added.extend(is_wanted.then(|| Event { attr, name: name.into(), ..Event::default() }));
            is_wanted.then(|| (recorded.len() + added.len() - 1) as u32)
        };
        for Event { attr, name, .. } in recorded {
            let copy = self.enriched(attr.clone(), 1);
            let is_wanted = copy != *attr && !attr.is_dummy() && attr.kind != self.attr.kind;
            made.copies.push(add(is_wanted, name, copy).map(|index| index as usize));
        }
        let sample_type = base.sample_type | SampleType::ADDR;
        made.branches = add(request.branches, "", Attr { config: 4, sample_type, ..base.clone() });
        let mut base = self.enriched(base, 0);
        let (Period::Instructions(sample_period)
        | Period::Ticks(sample_period)
        | Period::Nanoseconds(sample_period)) = self.period();
        made.instructions = add(request.instructions, "", Attr { config: 1, sample_period, ..base.clone() });
        made.cycles = add(request.cycles, "", Attr { config: 0, sample_period, ..base.clone() });
        base.sample_type -= SampleType::PERIOD;
        made.transactions = add(request.transactions, "transactions", Attr { config: 1, ..base.clone() });
        base.sample_type |= SampleType::RAW;
        let sleeps = request.power && self.attr.config & POWER_EVENTS != 0;
        for (packet, is_wanted) in [
            (Synth::Ptwrite, request.ptwrites),
            (Synth::Cbr, request.power),
            (Synth::Psb, request.power),
            (Synth::Mwait, sleeps),
            (Synth::Pwre, sleeps),
            (Synth::Exstop, sleeps),
            (Synth::Pwrx, sleeps),
            (Synth::Evt, request.interrupts && self.attr.config & EVENT_TRACE != 0),
            (Synth::Iflag, request.interrupts && self.info.has_event_trace),
        ] {
            let attr = Attr { kind: SYNTH, config: packet as u64, ..base.clone() };
            made.packets[packet as usize] = add(is_wanted, &format!("{packet:?}").to_lowercase(), attr);
        }
        self.made = made;
        added
    }

    /// The period of instruction samples, in instructions or ticks.
    fn period(&self) -> Period {
        match self.request.period {
            Period::Nanoseconds(time) => Period::Ticks(self.ticks(time)),
            period => period,
        }
    }

    /// The ticks of the time-stamp counter in some nanoseconds; 0 if its rate is unknown.
    fn ticks(&self, nanoseconds: u64) -> u64 {
        let Some(rate) = self.info.conversion else { return 0 };
        let ticks = (u128::from(nanoseconds) << rate.shift.min(64)) / u128::from(rate.mult);
        ticks.min(u128::from(u64::MAX >> 1)) as u64
    }

    /// The time of a value of that counter; 0 if there is none.
    #[inline]
    fn time(&self, tsc: u64) -> u64 {
        self.info.conversion.filter(|_| !self.is_timeless && tsc != 0).map_or(0, |rate| rate.time(tsc))
    }

    #[inline]
    fn mode(&self, address: u64) -> CpuMode {
        if address >= self.kernel_start { CpuMode::Kernel } else { CpuMode::User }
    }
}
