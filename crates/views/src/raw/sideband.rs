//! The line that describes a mapping, a fork, a switch or the like.

use ferf_abi::sideband::{FileIdentity, Mmap, Switch};
use ferf_abi::{Malformed, Record, RecordType, Sideband, Words, printable};

use super::notation::{Hex, record_name};
use super::tool_records;

const NAMESPACES: [&str; 7] = ["net", "uts", "ipc", "pid", "user", "mnt", "cgroup"];

/// Appends `PERF_RECORD_MMAP2 123/123: [...]` or the like, and a newline.
pub fn write_sideband(out: &mut Vec<u8>, record: &Record<'_>) {
    put!(out, "PERF_RECORD_{}", record_name(record.kind));
    let written = write_details(out, record);
    end_line(out, written);
}

/// Ends the text of a record, saying so if it could not all be read.
pub(super) fn end_line(out: &mut Vec<u8>, written: Result<(), Malformed>) {
    if let Err(cause) = written {
        put!(out, ": damaged: {cause}");
    }
    if out.last() != Some(&b'\n') {
        out.push(b'\n');
    }
}

/// What follows the record's name.
pub(super) fn write_details(out: &mut Vec<u8>, record: &Record<'_>) -> Result<(), Malformed> {
    match Sideband::parse(record)? {
        Some(Sideband::Mmap(mmap)) => write_mmap(out, &mmap),
        Some(Sideband::Comm(comm)) => {
            let exec = if comm.is_exec { " exec" } else { "" };
            put!(out, "{exec}: {}:{}/{}", printable(comm.name), comm.pid, comm.tid);
        }
        Some(Sideband::Fork(task) | Sideband::Exit(task)) => {
            put!(out, "({}:{}):({}:{})", task.pid, task.tid, task.ppid, task.ptid);
        }
        Some(Sideband::Lost { lost, .. }) => put!(out, " lost {lost}"),
        Some(Sideband::Aux { offset, size, flags }) => {
            let letters = "TOPC".chars().enumerate().filter(|(bit, _)| flags >> bit & 1 != 0);
            let letters: String = letters.map(|(_, letter)| letter).collect();
            put!(out, " offset: {} size: {} flags: {} [{letters}]", Hex(offset), Hex(size), Hex(flags));
        }
        Some(Sideband::ItraceStart { pid, tid }) => put!(out, " pid: {} tid: {}", pid as u32, tid as u32),
        Some(Sideband::Switch(switch)) => write_switch(out, switch),
        Some(Sideband::Namespaces { pid, tid, links }) => write_namespaces(out, pid, tid, links),
        Some(Sideband::Ksymbol(symbol)) => {
            put!(out, " addr {:x} len {} type {}", symbol.addr, symbol.len, symbol.kind);
            put!(out, " flags {:#x} name {}", symbol.flags, printable(symbol.name));
        }
        Some(Sideband::BpfEvent { kind, flags, id, .. }) => put!(out, " type {kind}, flags {flags}, id {id}"),
        Some(Sideband::Cgroup { id, path }) => put!(out, " cgroup: {id} {}", printable(path)),
        Some(Sideband::TextPoke { addr, old, new }) => {
            put!(out, " {addr:x}  old len {} new len {}", old.len(), new.len());
            for (age, line) in
                old.chunks(16).map(|line| ("Old", line)).chain(new.chunks(16).map(|line| ("New", line)))
            {
                put!(out, "\n            {age} bytes:");
                line.iter().for_each(|byte| put!(out, " {byte:02x}"));
            }
        }
        Some(Sideband::AuxOutputHwId { hw_id }) => put!(out, " hw_id: {}", Hex(hw_id)),
        None if record.kind == RecordType::BPF_METADATA => {
            tool_records::write_bpf_metadata(out, record.body())?
        }
        _ => {}
    }
    Ok(())
}

fn write_mmap(out: &mut Vec<u8>, mmap: &Mmap<'_>) {
    put!(out, " {}/{}: [{}({}) @ {}", mmap.pid, mmap.tid, Hex(mmap.start), Hex(mmap.len), Hex(mmap.pgoff));
    let path = printable(mmap.path);
    match mmap.identity {
        FileIdentity::None => return put!(out, "]: {} {path}", if mmap.is_code { 'x' } else { 'r' }),
        FileIdentity::Inode { major, minor, inode, generation } => {
            put!(out, " {major:02x}:{minor:02x} {inode} {generation}")
        }
        FileIdentity::BuildId(id) => put!(out, " <{}>", ferf_binaries::hex(id)),
    }
    let may = |bit: u32, letter: char| if mmap.prot & bit != 0 { letter } else { '-' };
    let sharing = if mmap.flags & 1 != 0 { 's' } else { 'p' };
    put!(out, "]: {}{}{}{sharing} {path}", may(1, 'r'), may(2, 'w'), may(4, 'x'));
}

fn write_switch(out: &mut Vec<u8>, switch: Switch) {
    let (direction, other_is) = match switch {
        Switch { is_out: false, .. } => ("IN", "prev"),
        Switch { is_preempted: false, .. } => ("OUT", "next"),
        _ => ("OUT preempt", "next"),
    };
    put!(out, " {direction:11}");
    if let Some((pid, tid)) = switch.other {
        put!(out, "  {other_is} pid/tid: {pid:5}/{tid:<5}");
    }
}

fn write_namespaces(out: &mut Vec<u8>, pid: i32, tid: i32, links: Words<'_>) {
    put!(out, " {pid}/{tid} - nr_namespaces: {}\n\t\t[", links.len() / 2);
    for (index, (device, inode)) in links.iter().step_by(2).zip(links.iter().skip(1).step_by(2)).enumerate() {
        let separator = match index {
            0 => "",
            _ if index % 4 == 0 => ", \n\t\t ",
            _ => ", ",
        };
        put!(
            out,
            "{separator}{index}/{}: {device}/{}",
            NAMESPACES.get(index).unwrap_or(&"UNKNOWN"),
            Hex(inode)
        );
    }
    out.push(b']');
}
