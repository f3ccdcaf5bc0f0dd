//! The fields that samples of a hardware trace have.

use std::io::Write;

use ferf_abi::decoded::Synth;
use ferf_abi::{ByteOrder, Malformed, Reader};
use ferf_analysis::BranchFlags;

use crate::digits::{left_aligned, pad, right_aligned};

const FLAGS_WIDTH: usize = 21;
const PACKET_WIDTH: usize = 34;

pub fn write_flags(out: &mut Vec<u8>, flags: BranchFlags) {
    use BranchFlags as F;
    const NAMES: [(F, &str); 13] = [
        (F::CALL, "call"),
        (F::RETURN, "return"),
        (F::CONDITIONAL, "jcc"),
        (F::empty(), "jmp"),
        (F::CALL.union(F::INTERRUPT), "int"),
        (F::RETURN.union(F::INTERRUPT), "iret"),
        (F::CALL.union(F::SYSCALL), "syscall"),
        (F::RETURN.union(F::SYSCALL), "sysret"),
        (F::ASYNC, "async"),
        (F::CALL.union(F::ASYNC).union(F::INTERRUPT), "hw int"),
        (F::TX_ABORT, "tx abrt"),
        (F::CALL.union(F::VM_ENTRY), "vmentry"),
        (F::CALL.union(F::VM_EXIT).union(F::ASYNC), "vmexit"),
    ];
    let kind = flags - F::TRACE_BEGIN - F::TRACE_END - F::IN_TX;
    let name = NAMES.iter().find(|(flags, _)| *flags | F::BRANCH == kind).map_or("", |(_, name)| name);
    let edge = [(F::TRACE_BEGIN, "tr strt "), (F::TRACE_END, "tr end  ")]
        .into_iter()
        .find(|it| flags.contains(it.0));
    let edge = edge.map_or("", |(_, edge)| edge);
    pad(out, 2);
    out.extend_from_slice(edge.as_bytes());
    if flags.contains(F::IN_TX) {
        out.extend_from_slice(name.as_bytes());
        right_aligned(out, "(x)", FLAGS_WIDTH - name.len());
    } else {
        left_aligned(out, name, FLAGS_WIDTH - edge.len());
    }
    out.push(b' ');
}

pub fn write_ipc(out: &mut Vec<u8>, [instructions, cycles]: [u64; 2]) {
    if let Some(ipc) = instructions.saturating_mul(100).checked_div(cycles).filter(|_| instructions != 0) {
        let _ = write!(out, " \t IPC: {}.{:02} ({instructions}/{cycles}) ", ipc / 100, ipc % 100);
    }
}

/// Appends what a sample says of its packet. One that is cut short says nothing.
pub fn write_packet(out: &mut Vec<u8>, config: u64, raw: &[u8]) {
    let kind = Synth::ALL.into_iter().find(|&kind| kind as u64 == config);
    if let Some(Ok(text)) = kind.map(|kind| packet_text(kind, Reader::new(raw, ByteOrder::Little))) {
        left_aligned(out, &text, PACKET_WIDTH);
    }
}

fn packet_text(kind: Synth, mut r: Reader<'_>) -> Result<String, Malformed> {
    let hex = |value: u64| crate::raw::Hex(value);
    let word = r.u32()?;
    Ok(match kind {
        Synth::Ptwrite => {
            let payload = r.u64()?;
            let bytes = &payload.to_le_bytes()[..8 - payload.leading_zeros() as usize / 8];
            let text =
                str::from_utf8(bytes).ok().filter(|text| text.bytes().all(|it| (b' '..=b'~').contains(&it)));
            format!(" IP: {} payload: {} {} ", word & 1, hex(payload), text.unwrap_or_default())
        }
        Synth::Mwait => {
            r.u64().map(|it| format!(" hints: {} extensions: {} ", hex(it & 0xff), hex(it >> 32 & 3)))?
        }
        Synth::Pwre => r.u64().map(|it| {
            format!(" hw: {} cstate: {} sub-cstate: {} ", it >> 7 & 1, it >> 12 & 15, it >> 8 & 15)
        })?,
        Synth::Exstop => format!(" IP: {} ", word & 1),
        Synth::Pwrx => {
            let [deepest, last, wake] = r.u64().map(|it| [it & 15, it >> 4 & 15, it >> 8 & 15])?;
            format!(" deepest cstate: {deepest} last cstate: {last} wake reason: {} ", hex(wake))
        }
        Synth::Cbr => {
            let (ratio, megahertz) = (word & 0xff, r.u32()?.saturating_add(500) / 1000);
            let share =
                (1000 * ratio).checked_div(word >> 16 & 0xff).map(|it| format!("({:3}%) ", (it + 5) / 10));
            format!(" cbr: {ratio:2} freq: {megahertz:4} MHz {}", share.unwrap_or_default())
        }
        Synth::Psb => format!(" psb offs: {}", hex(r.u64()?)),
        Synth::Evt => {
            const EVENTS: &str =
                ",INTR,IRET,SMI,RSM,SIPI,INIT,VMENTRY,VMEXIT,VMEXIT_INTR,SHUTDOWN,,UINTR,UIRET";
            let named = |names: &str, number: usize, prefix: &str| {
                let name = names.split(',').nth(number).filter(|name| !name.is_empty());
                name.map_or_else(|| format!("{prefix}{number}"), String::from)
            };
            let name = named(EVENTS, word as usize & 31, "");
            let mut text = format!(" cfe: {name} IP: {} vector: {}", word >> 7 & 1, word >> 8 & 0xff);
            for _ in 0..word >> 16 {
                text += &format!(
                    " {}: {}",
                    named("PFA,VMXQ,VMXR", r.u64()? as usize & 63, "EVD_"),
                    hex(r.u64()?)
                );
            }
            text
        }
        Synth::Iflag => {
            format!(
                " IFLAG: {}->{} {} branch",
                !word & 1,
                word & 1,
                if word & 2 == 0 { "non" } else { "via" }
            )
        }
    })
}
