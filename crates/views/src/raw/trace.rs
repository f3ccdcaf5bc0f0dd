//! The description of an Intel Processor Trace, its packets and its errors, in perf's words.

use ferf_abi::auxtrace::PtInfo;
use ferf_abi::decoded::TraceError;
use ferf_abi::{Malformed, Record, printable};
use ferf_intel_pt::{Ip, IpForm, Packet, Parser};

use super::notation::{Hex, hex_digits};

/// The PADs after a packet are listed with it, until it has this many bytes.
const PADDED_LEN: usize = 8;

/// Appends the line for an AUXTRACE_ERROR record.
pub fn write_trace_error(out: &mut Vec<u8>, record: &Record<'_>) {
    let Ok(TraceError { code, cpu, pid, tid, ip, time, message }) = TraceError::parse(record) else {
        return put!(out, " instruction trace error, which is damaged\n");
    };
    put!(out, " instruction trace error type 1 time {}", time / 1_000_000_000);
    if time != 0 {
        put!(out, ".{:09}", time % 1_000_000_000);
    }
    put!(out, " cpu {cpu} pid {pid} tid {tid} ip {} code {code}: {}\n", Hex(ip), printable(message));
}

/// Appends the fields of an AUXTRACE_INFO record, as far as it has them.
pub fn write_info(out: &mut Vec<u8>, record: &Record<'_>) -> Result<(), Malformed> {
    const NAMES: [&str; 17] = [
        "PMU Type",
        "Time Shift",
        "Time Multiplier",
        "Time Zero",
        "Cap Time Zero",
        "TSC bit",
        "NoRETComp bit",
        "Have sched_switch",
        "Snapshot mode",
        "Per-cpu maps",
        "MTC bit",
        "MTC freq bits",
        "TSC:CTC numerator",
        "TSC:CTC denominator",
        "CYC bit",
        "Max non-turbo ratio",
        "Filter string len.",
    ];
    let mut r = record.body();
    put!(out, " type: {}\n", (r.u32()?, r.u32()?).0);
    let Some(info) = PtInfo::parse(record)? else { return Ok(()) };
    for name in NAMES {
        let Ok(value) = r.u64() else { return Ok(()) };
        let value = if name.contains(" bit") { Hex(value).to_string() } else { value.to_string() };
        put!(out, "  {name:20}{value}\n");
    }
    put!(out, "  {:20}{}\n", "Filter string", printable(&info.filter));
    if r.rest().len() > info.filter.len().next_multiple_of(8) {
        put!(out, "  {:20}{}\n", "Cap Event Trace", u8::from(info.has_event_trace));
    }
    Ok(())
}

/// Lists the packets of a piece of trace. `flush` is given the text now and then.
pub fn write_packets<E>(trace: &[u8], mut flush: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
    let (out, mut parser, mut at) = (&mut Vec::new(), Parser::default(), 0);
    put!(out, ".\n. ... Intel Processor Trace data: size {} bytes\n", trace.len());
    while at < trace.len() {
        let parsed = parser.parse(&trace[at..]);
        let padded = |len: usize| {
            len + trace[at + len..]
                .iter()
                .take(PADDED_LEN.saturating_sub(len))
                .take_while(|&&it| it == 0)
                .count()
        };
        let bytes = &trace[at..][..parsed.map_or(1, |(_, len)| padded(len))];
        put!(out, ".  {at:08x}: ");
        bytes.iter().map(|&byte| hex_digits(byte)).for_each(|[high, low]| out.extend([b' ', high, low]));
        crate::digits::pad(out, 3 * 16_usize.saturating_sub(bytes.len()) + 1);
        match parsed {
            Ok((packet, _)) => describe(out, packet, bytes),
            Err(_) => put!(out, "Bad packet!"),
        }
        out.push(b'\n');
        at += bytes.len();
        if out.len() > 64 << 10 {
            flush(out)?;
            out.clear();
        }
    }
    flush(out)
}

fn describe(out: &mut Vec<u8>, packet: Packet, bytes: &[u8]) {
    use Packet::*;
    // perf also shows the reserved bits of some payloads.
    let raw = |len: usize| bytes.iter().skip(2).take(len).rfold(0, |word, &byte| word << 8 | u64::from(byte));
    let mut address = |name: &str, ip: Ip| match ip.form {
        IpForm::Suppressed => put!(out, "{name} no ip"),
        _ => put!(out, "{name} {:#x}", ip.payload),
    };
    match packet {
        Tip(ip) => address("TIP", ip),
        TipPge(ip) => address("TIP.PGE", ip),
        TipPgd(ip) => address("TIP.PGD", ip),
        Fup(ip) => address("FUP", ip),
        Pad => put!(out, "PAD"),
        Psb => put!(out, "PSB"),
        PsbEnd => put!(out, "PSBEND"),
        Ovf => put!(out, "OVF"),
        TraceStop => put!(out, "TraceSTOP"),
        Tnt { bits, count, .. } => {
            put!(out, "TNT ");
            out.extend((0..count).rev().map(|bit| if bits >> bit & 1 == 0 { b'N' } else { b'T' }));
            put!(out, " ({count})");
        }
        ModeExec { bits, interrupts } => put!(out, "MODE.Exec IF:{} {}", u8::from(interrupts), bits as u8),
        ModeTsx(state) => put!(out, "MODE.TSX TXAbort:{} InTX:{}", state as u8 >> 1, state as u8 & 1),
        Pip { cr3, guest } => put!(out, "PIP {:#x} (NR={})", cr3 >> 5, u8::from(guest)),
        Vmcs(_) => put!(out, "VMCS {:#x}", raw(5)),
        Tsc(tsc) => put!(out, "TSC {tsc:#x}"),
        Tma { ctc, fast_counter } => put!(out, "TMA CTC {ctc:#x} FC {fast_counter:#x}"),
        Mtc(ctc) => put!(out, "MTC {ctc:#x}"),
        Cyc(cycles) => put!(out, "CYC {cycles:#x}"),
        Cbr(_) => put!(out, "CBR {:#x}", raw(2)),
        Mnt(payload) => put!(out, "MNT {payload:#x}"),
        Ptw { payload, fup, .. } => put!(out, "PTWRITE {payload:#x} IP:{}", u8::from(fup)),
        Exstop { fup } => put!(out, "EXSTOP IP:{}", u8::from(fup)),
        Bep { fup } => put!(out, "BEP IP:{}", u8::from(fup)),
        Mwait { hints, extensions } => {
            put!(out, "MWAIT {:#x} Hints {:#x} Extensions {:#x}", raw(8), hints & 0xff, extensions & 3);
        }
        Pwre { state, sub_state, hardware } => {
            put!(out, "PWRE {:#x} HW:{} CState:{state} Sub-CState:{sub_state}", raw(2), u8::from(hardware));
        }
        Pwrx { last, deepest, wake } => {
            put!(out, "PWRX {:#x} Last CState:{last} Deepest CState:{deepest} Wake Reason {wake:#x}", raw(5));
        }
        Bbp { kind, wide } => put!(out, "BBP SZ {}-byte Type {kind:#x}", if wide { 8 } else { 4 }),
        Bip { id, payload, .. } => put!(out, "BIP ID {id:#04x} Value {payload:#x}"),
        Cfe { kind, vector, fup } => {
            put!(out, "CFE IP:{} Type {kind:#04x} Vector {vector:#x}", u8::from(fup))
        }
        Evd { kind, payload } => put!(out, "EVD Type {kind:#04x} Payload {payload:#x}"),
        Trig { triggers, fup, .. } => put!(out, "TRIG IP:{} Triggers {triggers:#x}", u8::from(fup)),
    }
}
