//! The contents of the records that a recorder writes itself.

use ferf_abi::auxtrace::AuxTrace;
use ferf_abi::{Malformed, Reader, Record, RecordType, printable};

use super::notation::{Hex, join, number_list, set_bits};

/// What follows the record's name. Types without a description get none.
pub fn write_details(out: &mut Vec<u8>, record: &Record<'_>) -> Result<(), Malformed> {
    let mut r = record.body();
    match record.kind {
        RecordType::ID_INDEX => write_id_index(out, r)?,
        RecordType::THREAD_MAP => {
            let count = r.u64()?;
            let threads = r.words(count.saturating_mul(3))?.iter().step_by(3).map(|tid| tid as i32);
            put!(out, " nr: {count} thread{}: {}", if count > 1 { "s" } else { "" }, join(threads, ", "));
        }
        RecordType::CPU_MAP => put!(out, ": {}", cpu_list(r)?),
        RecordType::EVENT_UPDATE => {
            let kind = r.u64()?;
            put!(out, "\n... id:    {}\n", r.u64()?);
            match kind {
                0 => put!(out, "... unit:  {}", printable(r.trailing_text())),
                1 => put!(out, "... scale: {:.6}", f64::from_bits(r.u64()?)),
                2 => put!(out, "... name:  {}", printable(r.trailing_text())),
                3 => put!(out, "... {}", cpu_list(r)?),
                _ => put!(out, "... unknown type"),
            }
        }
        RecordType::TIME_CONV => {
            put!(out, "\n... Time Shift      {}\n... Time Multiplier {}\n", r.u64()?, r.u64()?);
            put!(out, "... Time Zero       {}\n", r.u64()?);
            if !r.rest().is_empty() {
                put!(out, "... Time Cycles     {}\n... Time Mask       {}\n", r.u64()?, Hex(r.u64()?));
                put!(out, "... Cap Time Zero   {}\n... Cap Time Short  {}\n", r.u8()?, r.u8()?);
            }
        }
        RecordType::AUXTRACE_INFO => super::trace::write_info(out, record)?,
        RecordType::AUXTRACE_ERROR => super::trace::write_trace_error(out, record),
        RecordType::AUXTRACE => {
            let AuxTrace { size, offset, reference, index, tid, cpu } = AuxTrace::parse(record)?;
            put!(out, " size: {}  offset: {}  ref: {}", Hex(size), Hex(offset), Hex(reference));
            put!(out, "  idx: {index}  tid: {tid}  cpu: {cpu}");
        }
        RecordType::BPF_METADATA => write_bpf_metadata(out, r)?,
        RecordType::FINISHED_ROUND | RecordType::HEADER_TRACING_DATA => {}
        _ => put!(out, ": unhandled!"),
    }
    Ok(())
}

pub fn write_bpf_metadata(out: &mut Vec<u8>, mut r: Reader<'_>) -> Result<(), Malformed> {
    put!(out, " prog {}\n", printable(r.text(512)?));
    for index in 0..r.u64()? {
        put!(out, "  entry {index}: {:>20} = {}\n", printable(r.text(64)?), printable(r.text(256)?));
    }
    Ok(())
}

fn write_id_index(out: &mut Vec<u8>, mut r: Reader<'_>) -> Result<(), Malformed> {
    let count = r.u64()?;
    let mut entries = Reader::new(r.bytes(count.saturating_mul(32))?, r.order());
    put!(out, " nr: {count}\n");
    for _ in 0..count {
        let (id, index, cpu, tid) = (entries.u64()?, entries.u64()?, entries.u64()?, entries.u64()?);
        put!(out, " ... id: {id}  idx: {index}  cpu: {}  tid: {}", cpu as i64, tid as i64);
        // A second array follows in recordings of guests.
        if let (Ok(machine), Ok(vcpu)) = (r.u64(), r.u64()) {
            put!(out, "  machine_pid: {}  vcpu: {}", machine as i64, vcpu as i64);
        }
        out.push(b'\n');
    }
    Ok(())
}

/// A set of CPUs is stored as a list, a mask or a range. In each, -1 stands for any CPU.
fn cpu_list(mut r: Reader<'_>) -> Result<String, Malformed> {
    Ok(match r.u16()? {
        0 => {
            let cpus = (0..r.u16()?).map(|_| r.u16().map(|cpu| (cpu as i16).into()));
            number_list(cpus.collect::<Result<Vec<_>, _>>()?.into_iter())
        }
        1 => match (r.u16()?, r.u16()?) {
            (count, 4) => {
                let words = (0..count).map(|_| r.u32().map(u64::from)).collect::<Result<Vec<_>, _>>()?;
                number_list(set_bits(words.into_iter(), 32))
            }
            (count, _) => {
                number_list(set_bits(r.u32().and_then(|_padding| r.words(count.into()))?.iter(), 64))
            }
        },
        _ => {
            let (has_any, _padding) = (r.u8()? != 0, r.u8()?);
            let range = i64::from(r.u16()? as i16)..=i64::from(r.u16()? as i16);
            number_list(has_any.then_some(-1).into_iter().chain(range))
        }
    })
}
