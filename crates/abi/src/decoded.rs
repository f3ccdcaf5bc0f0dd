//! What tools make of a hardware trace, and store in its place: errors, and events that no PMU has.

use crate::{ByteOrder, EventType, Malformed, Record, RecordType};

const MESSAGE_ROOM: usize = 64;

/// The type of the events in [`Synth`].
pub const SYNTH: EventType = EventType(1 << 31);

/// The `config` of an event that stands for a packet. Its samples' raw data is a little-endian word of
/// 32 bits, and then of 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of PERF_SYNTH_INTEL_*")]
pub enum Synth {
    Ptwrite,
    Mwait,
    Pwre,
    Exstop,
    Pwrx,
    Cbr,
    Psb,
    Evt,
    Iflag,
}

impl Synth {
    /// All, by their `config`.
    pub const ALL: [Self; 9] = {
        use Synth::*;
        [Ptwrite, Mwait, Pwre, Exstop, Pwrx, Cbr, Psb, Evt, Iflag]
    };
}

/// An AUXTRACE_ERROR record: a place at which a trace could not be followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of perf_record_auxtrace_error")]
pub struct TraceError<'a> {
    pub code: u32,
    pub cpu: i32,
    pub pid: i32,
    pub tid: i32,
    pub ip: u64,
    pub time: u64,
    pub message: &'a [u8],
}

impl<'a> TraceError<'a> {
    /// Reads the record. Its first form had no time.
    pub fn parse(record: &Record<'a>) -> Result<Self, Malformed> {
        let r = &mut record.body();
        let (_kind, code, cpu, pid, tid, form) = (r.u32()?, r.u32()?, r.i32()?, r.i32()?, r.i32()?, r.u32()?);
        let (ip, time) = (r.u64()?, if form == 0 { 0 } else { r.u64()? });
        Ok(Self { code, cpu, pid, tid, ip, time, message: r.text(r.rest().len().min(MESSAGE_ROOM) as u64)? })
    }

    /// Appends the record.
    pub fn write(&self, order: ByteOrder, out: &mut Vec<u8>) {
        let _always_fits = Record::write(out, order, RecordType::AUXTRACE_ERROR, 0, |w| {
            w.u32(1).u32(self.code).i32(self.cpu).i32(self.pid).i32(self.tid).u32(1);
            w.u64(self.ip).u64(self.time).text(&self.message[..self.message.len().min(MESSAGE_ROOM - 1)], 8);
        });
    }
}
