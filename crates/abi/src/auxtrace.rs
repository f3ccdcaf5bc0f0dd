//! The records that a tool writes around a hardware trace: its pieces, how to decode it, and its clock.

use crate::{ByteOrder, Chunk, Malformed, Record, RecordType};

/// In the flags of an AUX record: the ring was full, and trace is missing after this piece.
pub const TRUNCATED: u64 = 1;
/// In the flags of an AUX record: the piece has gaps.
pub const PARTIAL: u64 = 4;

/// An AUXTRACE record. A piece of trace follows it, and does not count toward its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AuxTrace {
    /// The piece's length, with the zeros that pad it to 8 bytes.
    pub size: u64,
    /// Its position in all that its ring has held, as in AUX records.
    pub offset: u64,
    /// The time-stamp counter when it was read, which supplies the bits that TSC packets lack.
    pub reference: u64,
    /// The number of its ring.
    pub index: u32,
    /// The ring's thread, or -1.
    pub tid: i32,
    /// The ring's CPU, or -1.
    pub cpu: i32,
}

impl AuxTrace {
    /// Reads the record.
    pub fn parse(record: &Record<'_>) -> Result<Self, Malformed> {
        let r = &mut record.body();
        let (size, offset, reference) = (r.u64()?, r.u64()?, r.u64()?);
        Ok(Self { size, offset, reference, index: r.u32()?, tid: r.i32()?, cpu: r.i32()? })
    }

    /// The record with its piece of trace, which is padded and sets its size.
    pub fn with(self, mut trace: Vec<u8>, order: ByteOrder) -> Chunk {
        trace.resize(trace.len().next_multiple_of(8), 0);
        let mut record = Vec::new();
        Self { size: trace.len() as u64, ..self }.write(order, &mut record);
        Chunk { trace, ..Chunk::from(record) }
    }

    /// Appends the record, without its trace.
    pub fn write(&self, order: ByteOrder, out: &mut Vec<u8>) {
        let _always_fits = Record::write(out, order, RecordType::AUXTRACE, 0, |w| {
            w.u64(self.size).u64(self.offset).u64(self.reference);
            w.u32(self.index).i32(self.tid).i32(self.cpu).u32(0);
        });
    }
}

/// Turns the time-stamp counter into the time of records. A TIME_CONV record holds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of time_* in the kernel's perf_event_mmap_page")]
pub struct TscConversion {
    pub shift: u16,
    pub mult: u32,
    pub zero: u64,
}

impl TscConversion {
    /// The time at a value of the counter.
    #[inline]
    pub fn time(&self, tsc: u64) -> u64 {
        let scaled = (u128::from(tsc) * u128::from(self.mult)).checked_shr(self.shift.into());
        self.zero.wrapping_add(scaled.unwrap_or(0) as u64)
    }

    /// Appends a TIME_CONV record.
    pub fn write(&self, order: ByteOrder, out: &mut Vec<u8>) {
        let _always_fits = Record::write(out, order, RecordType::TIME_CONV, 0, |w| {
            // The counter has all 64 bits, so it needs no base and no mask.
            w.u64(self.shift.into()).u64(self.mult.into()).u64(self.zero).u64(0).u64(0).u8(1);
        });
    }
}

/// The records that say which thread a CPU's trace belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SwitchSource {
    /// There are none.
    #[default]
    None = 0,
    /// Samples of `sched:sched_switch`.
    Tracepoint = 1,
    /// SWITCH records.
    PerThread = 2,
    /// SWITCH_CPU_WIDE records.
    CpuWide = 3,
}

/// The AUXTRACE_INFO record of Intel Processor Trace. Masks select bits of the event's `config`; those that
/// an old recording lacks are 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "a mask bears the name of its term")]
pub struct PtInfo {
    /// The type of the event's attr.
    pub pmu_type: u32,
    /// `None` if the kernel's clock does not follow the time-stamp counter.
    pub conversion: Option<TscConversion>,
    pub tsc_mask: u64,
    pub noretcomp_mask: u64,
    pub switches: SwitchSource,
    /// Whether pieces are snapshots, which may overlap or have gaps between them.
    pub is_snapshot: bool,
    /// Whether a ring is a CPU's, not a thread's.
    pub is_per_cpu: bool,
    pub mtc_mask: u64,
    pub mtc_period_mask: u64,
    /// Ticks of the time-stamp counter for each of the crystal clock, as a fraction.
    pub tsc_ctc_ratio: (u32, u32),
    pub cyc_mask: u64,
    pub max_nonturbo_ratio: u64,
    /// The address filters, as the kernel was given them.
    pub filter: Vec<u8>,
    pub has_event_trace: bool,
}

impl PtInfo {
    const KIND: u32 = 1;

    /// Reads an AUXTRACE_INFO record; `None` if it is another tracer's.
    pub fn parse(record: &Record<'_>) -> Result<Option<Self>, Malformed> {
        let r = &mut record.body();
        if (r.u32()?, r.u32()?).0 != Self::KIND {
            return Ok(None);
        }
        let (pmu_type, shift, mult, zero) = (r.u64()? as u32, r.u64()? as u16, r.u64()? as u32, r.u64()?);
        let conversion = (r.u64()? != 0 && mult != 0).then_some(TscConversion { shift, mult, zero });
        let (tsc_mask, noretcomp_mask) = (r.u64()?, r.u64()?);
        let switches = match r.u64()? {
            1 => SwitchSource::Tracepoint,
            2 => SwitchSource::PerThread,
            3 => SwitchSource::CpuWide,
            _ => SwitchSource::None,
        };
        let (is_snapshot, is_per_cpu) = (r.u64()? != 0, r.u64()? != 0);
        let [mtc_mask, mtc_period_mask, numerator, denominator, cyc_mask, max_nonturbo_ratio, filter_len] =
            std::array::from_fn(|_| r.u64().unwrap_or(0));
        let filter_room = if filter_len == 0 { 0 } else { (filter_len | 7).saturating_add(1) };
        Ok(Some(Self {
            pmu_type,
            conversion,
            tsc_mask,
            noretcomp_mask,
            switches,
            is_snapshot,
            is_per_cpu,
            mtc_mask,
            mtc_period_mask,
            tsc_ctc_ratio: (numerator as u32, denominator as u32),
            cyc_mask,
            max_nonturbo_ratio,
            filter: r.text(filter_room)?.to_vec(),
            has_event_trace: r.u64().is_ok_and(|word| word != 0),
        }))
    }

    /// Appends the record, after a TIME_CONV record if there is a conversion. False if the filter does not fit.
    #[must_use]
    pub fn write(&self, order: ByteOrder, out: &mut Vec<u8>) -> bool {
        self.conversion.inspect(|conversion| conversion.write(order, out));
        let TscConversion { shift, mult, zero } = self.conversion.unwrap_or_default();
        Record::write(out, order, RecordType::AUXTRACE_INFO, 0, |w| {
            w.u32(Self::KIND).u32(0).u64(self.pmu_type.into());
            w.u64(shift.into()).u64(mult.into()).u64(zero).u64(self.conversion.is_some().into());
            w.u64(self.tsc_mask).u64(self.noretcomp_mask).u64(self.switches as u64);
            w.u64(self.is_snapshot.into()).u64(self.is_per_cpu.into());
            w.u64(self.mtc_mask).u64(self.mtc_period_mask);
            w.u64(self.tsc_ctc_ratio.0.into()).u64(self.tsc_ctc_ratio.1.into());
            w.u64(self.cyc_mask).u64(self.max_nonturbo_ratio).u64(self.filter.len() as u64);
            if !self.filter.is_empty() {
                w.text(&self.filter, 8);
            }
            w.u64(self.has_event_trace.into());
        })
    }
}
