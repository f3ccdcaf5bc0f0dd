//! Reads jitdump files, in which a runtime describes each function that it compiles or moves.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use foldhash::HashMap;
use gimli::{EndianSlice, Reader, RunTimeEndian};

use crate::demangle::display_name;
use crate::{GeneratedBody, GeneratedFunction, GeneratedLine, GeneratedUnwind, Machine, Missing};

const MAGIC: u32 = 0x4a69_5444;
const HEADER_SIZE: usize = 40;
const PREFIX_SIZE: usize = 16;
/// A load up to its name.
const LOAD_SIZE: usize = 56;
/// No writer has kinds or sizes of records beyond these.
const LAST_KIND: u32 = 0xff;
const LARGEST_RECORD: usize = 256 << 20;
const LOAD: u32 = 0;
const MOVE: u32 = 1;
const DEBUG: u32 = 2;
const UNWIND: u32 = 4;
/// What V8 puts in the header's padding.
const V8_MARK: u32 = 0xdead_beef;
/// V8 and LLVM add this to each line's address, since perf once put the code so far into its ELF files.
const LINE_SHIFT: u64 = 0x40;
/// Bits for what a dump has shown of its lines' addresses.
const SEEMS_SHIFTED: u8 = 1;
const IS_EXACT: u8 = 2;
/// The size of a debug record's entry, without its file name.
const ENTRY_SIZE: usize = 16;

type Cursor<'a> = EndianSlice<'a, RunTimeEndian>;

/// What a dump says of itself.
#[derive(Clone, Copy, Debug)]
pub struct JitHeader {
    /// What its code was compiled for.
    pub machine: Machine,
    /// The process, by its own count.
    pub pid: u32,
    /// Whether times are ticks of the processor's counter, and not nanoseconds of `CLOCK_MONOTONIC`.
    pub has_ticks: bool,
}

/// A function that comes to an address.
#[derive(Clone)]
pub struct JitEvent {
    /// When, by the dump's clock.
    pub time: u64,
    /// The process, by its own count.
    pub pid: u32,
    /// The thread, likewise.
    pub tid: u32,
    /// The number that the runtime gives the function.
    pub index: u64,
    /// Where its first byte is from now on.
    pub address: u64,
    /// Where it was, if it has moved.
    pub moved_from: Option<u64>,
    /// The function, with the lines and unwind tables that came before its load.
    pub function: Arc<GeneratedFunction>,
}

/// Part of a record, which is parsed only if its function is sampled.
#[derive(Clone)]
struct Piece(Arc<Vec<u8>>, Range<usize>);

impl Piece {
    fn cursor(&self, order: RunTimeEndian) -> Cursor<'_> {
        Cursor::new(&self.0[self.1.clone()], order)
    }
}

/// Reads a dump, whole or piece by piece as it is written.
#[derive(Default)]
pub struct JitDump {
    header: Option<JitHeader>,
    demangles: bool,
    is_v8: bool,
    /// The start of a record that is not yet whole, and how long that must grow.
    rest: Vec<u8>,
    wanted: usize,
    is_damaged: bool,
    /// Whether `rest` is not known to start a record.
    is_lost: bool,
    /// Debug records that wait for their loads, by address.
    lines: HashMap<u64, Piece>,
    unwind: Option<Piece>,
    by_index: HashMap<u64, Arc<GeneratedFunction>>,
    line_evidence: Arc<AtomicU8>,
}

impl JitDump {
    /// A reader that has read nothing.
    pub fn new(demangles: bool) -> Self {
        Self { demangles, ..Self::default() }
    }

    /// The header, once it has been read.
    pub fn header(&self) -> Option<JitHeader> {
        self.header
    }

    /// Whether a header or record was met that cannot be right. Reading goes on from the next load: a forked
    /// child, such as Python's, may have written its copy of the runtime's buffer into the middle of the dump.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged
    }

    /// Takes the dump's next bytes, and returns the loads and moves that they complete, in the dump's order.
    pub fn read(&mut self, bytes: Vec<u8>) -> Vec<JitEvent> {
        let mut events = Vec::new();
        if self.is_damaged && self.header.is_none() {
            return events;
        }
        if self.rest.is_empty() {
            self.rest = bytes
        } else {
            self.rest.extend(bytes)
        }
        if self.rest.len() < self.wanted {
            return events;
        }
        let (bytes, mut start) = (Arc::new(std::mem::take(&mut self.rest)), 0);
        loop {
            if self.is_lost {
                let found =
                    bytes[start..].windows(LOAD_SIZE).position(|it| self.starts_load(it) == Some(true));
                self.is_lost = found.is_none();
                start += found.unwrap_or((bytes.len() - start).saturating_sub(LOAD_SIZE - 1));
            }
            let size = if self.is_lost { Some(LOAD_SIZE) } else { self.next_size(&bytes[start..]) };
            match size {
                Some(size) if size > bytes.len() - start => {
                    (self.rest, self.wanted) = (bytes[start..].to_vec(), size);
                    return events;
                }
                Some(size) if self.take(Piece(bytes.clone(), start..start + size), &mut events).is_ok() => {
                    start += size;
                }
                _ => {
                    (self.is_damaged, self.is_lost, self.unwind) = (true, true, None);
                    if self.header.is_none() {
                        return events;
                    }
                    start += 1;
                }
            }
        }
    }

    /// How many bytes are needed to go on; `None` if the next ones are no header or record.
    fn next_size(&self, bytes: &[u8]) -> Option<usize> {
        let (least, size_at) = if self.header.is_some() { (PREFIX_SIZE, 4) } else { (HEADER_SIZE, 8) };
        if bytes.len() < least {
            return Some(least);
        }
        let size = Cursor::new(&bytes[size_at..], self.order(bytes)?).read_u32().ok()? as usize;
        let kind = Cursor::new(bytes, self.order(bytes)?).read_u32().ok().filter(|_| self.header.is_some());
        ((least..=LARGEST_RECORD).contains(&size) && kind.is_none_or(|kind| kind <= LAST_KIND))
            .then_some(size)
    }

    /// Whether bytes that may lie anywhere in a record are surely the start of a load.
    fn starts_load(&self, bytes: &[u8]) -> Option<bool> {
        let r = &mut Cursor::new(bytes, self.order(bytes)?);
        let (kind, size, _) = (r.read_u32().ok()?, r.read_u32().ok()?, r.read_u64().ok()?);
        let (pid, _, place) = (r.read_u32().ok()?, r.read_u32().ok()?, r.read_u64().ok()?);
        let (address, code_size) = (r.read_u64().ok()?, r.read_u64().ok()?);
        Some(
            kind == LOAD
                && pid == self.header?.pid
                && place == address
                && (1..size.into()).contains(&code_size),
        )
    }

    fn order(&self, bytes: &[u8]) -> Option<RunTimeEndian> {
        match self.header {
            Some(header) if header.machine.is_big_endian => Some(RunTimeEndian::Big),
            Some(_) => Some(RunTimeEndian::Little),
            None if bytes.starts_with(&MAGIC.to_be_bytes()) => Some(RunTimeEndian::Big),
            None => bytes.starts_with(&MAGIC.to_le_bytes()).then_some(RunTimeEndian::Little),
        }
    }

    fn take(&mut self, record: Piece, events: &mut Vec<JitEvent>) -> gimli::Result<()> {
        let order = self.order(&record.0[record.1.clone()]).unwrap_or_default();
        let r = &mut record.cursor(order);
        let Some(header) = self.header else { return self.take_header(r) };
        let (kind, _, time) = (r.read_u32()?, r.read_u32()?, r.read_u64()?);
        let rest = |r: &Cursor<'_>| Piece(record.0.clone(), record.1.end - r.len()..record.1.end);
        match kind {
            LOAD => {
                let (pid, tid, _) = (r.read_u32()?, r.read_u32()?, r.read_u64()?);
                let (address, size, index) = (r.read_u64()?, r.read_u64()?, r.read_u64()?);
                let name: Arc<str> =
                    display_name(r.read_null_terminated_slice()?.slice(), self.demangles).into();
                let parts = Parts {
                    order,
                    addresses: address..address.saturating_add(size),
                    code: rest(r),
                    v8_name: self.is_v8.then(|| name.clone()),
                    lines: self.lines.remove(&address),
                    unwind: self.unwind.take(),
                    line_evidence: self.line_evidence.clone(),
                };
                parts.weigh_lines();
                let function =
                    Arc::new(GeneratedFunction::new(name, address, size, header.machine, move || {
                        parts.body()
                    }));
                self.by_index.insert(index, function.clone());
                events.push(JitEvent { time, pid, tid, index, address, moved_from: None, function });
            }
            MOVE => {
                let (pid, tid, _, old) = (r.read_u32()?, r.read_u32()?, r.read_u64()?, r.read_u64()?);
                let (address, _, index) = (r.read_u64()?, r.read_u64()?, r.read_u64()?);
                let moved =
                    |function| JitEvent { time, pid, tid, index, address, moved_from: Some(old), function };
                events.extend(self.by_index.get(&index).cloned().map(moved));
            }
            DEBUG => {
                let address = r.read_u64()?;
                self.lines.insert(address, rest(r));
            }
            UNWIND => self.unwind = Some(rest(r)),
            _ => {}
        }
        Ok(())
    }

    fn take_header(&mut self, r: &mut Cursor<'_>) -> gimli::Result<()> {
        r.skip(12)?;
        let (number, padding, pid) = (r.read_u32()?, r.read_u32()?, r.read_u32()?);
        let (_, flags) = (r.read_u64()?, r.read_u64()?);
        let machine = machine(number as u16, r.endian() == RunTimeEndian::Big);
        self.header = Some(JitHeader { machine, pid, has_ticks: flags & 1 != 0 });
        self.is_v8 = padding == V8_MARK;
        self.line_evidence.store(if self.is_v8 { SEEMS_SHIFTED } else { 0 }, Relaxed);
        Ok(())
    }
}

/// A dump does not give the size of an address.
fn machine(elf_machine: u16, is_big_endian: bool) -> Machine {
    use object::elf::{EM_386, EM_ARM, EM_PPC};
    Machine { elf_machine, is_64: ![EM_386.0, EM_ARM.0, EM_PPC.0].contains(&elf_machine), is_big_endian }
}

/// The records of one function.
struct Parts {
    order: RunTimeEndian,
    addresses: Range<u64>,
    /// What follows the name.
    code: Piece,
    /// The count of entries, and the entries.
    lines: Option<Piece>,
    /// The function's name, if V8 compiled it.
    v8_name: Option<Arc<str>>,
    unwind: Option<Piece>,
    line_evidence: Arc<AtomicU8>,
}

impl Parts {
    /// Each line's recorded distance from the function's start, its number and its file.
    /// With `sole_file`, the entries' own names are passed over as being of its length.
    fn entries<'a>(&'a self, sole_file: Option<&'a [u8]>) -> impl Iterator<Item = (u64, u32, &'a [u8])> {
        let (count, mut r) = self.counted_entries().unwrap_or((0, Cursor::new(&[], self.order)));
        (0..count).map_while(move |_| {
            let (address, line, _) = (r.read_u64().ok()?, r.read_i32().ok()?, r.read_u32().ok()?);
            let file = match sole_file {
                Some(file) => r.skip(file.len() + 1).ok().map(|()| file)?,
                None => r.read_null_terminated_slice().ok()?.slice(),
            };
            Some((address.wrapping_sub(self.addresses.start), line.max(0) as u32, file))
        })
    }

    fn counted_entries(&self) -> Option<(u64, Cursor<'_>)> {
        let mut r = self.lines.as_ref()?.cursor(self.order);
        Some((r.read_u64().ok()?, r))
    }

    /// The V8 of node 20 writes stray bytes in place of some file names, as many as the name has. The function's
    /// own name ends with that of its file, whose length shows whether every entry is from there.
    fn sound_entries(&self) -> Option<impl Iterator<Item = (u64, u32, &[u8])>> {
        let is_text = |file| {
            str::from_utf8(file).is_ok_and(|file| !file.is_empty() && !file.contains(char::is_control))
        };
        let Some(name) =
            self.v8_name.as_ref().filter(|_| !self.entries(None).all(|(.., file)| is_text(file)))
        else {
            return Some(self.entries(None));
        };
        let (place, (count, rest)) = (name.rsplitn(3, ':').nth(2)?, self.counted_entries()?);
        let fits = |file: &&str| {
            let size = count.saturating_mul((ENTRY_SIZE + file.len() + 1) as u64);
            (rest.len() as u64).checked_sub(size).is_some_and(|padding| padding < 8)
        };
        let file = place.rmatch_indices(' ').map(|(space, _)| &place[space + 1..]).find(fits)?;
        Some(self.entries(Some(file.as_bytes())))
    }

    /// A shifted function has a line at [`LINE_SHIFT`] if it has one for its first byte, and none before that.
    fn weigh_lines(&self) {
        let evidence = match self.entries(None).next() {
            Some((0..LINE_SHIFT, ..)) => IS_EXACT,
            Some((LINE_SHIFT, ..)) => SEEMS_SHIFTED,
            _ => 0,
        };
        self.line_evidence.fetch_or(evidence, Relaxed);
    }

    fn body(&self) -> Result<GeneratedBody, Missing> {
        let shift = if self.line_evidence.load(Relaxed) == SEEMS_SHIFTED { LINE_SHIFT } else { 0 };
        let mut file: Arc<str> = Arc::default();
        let line = |(offset, line, name): (u64, u32, &[u8])| {
            // One byte of 0xff stands for the file before.
            if name != [0xff] && name != file.as_bytes() {
                file = String::from_utf8_lossy(name).into();
            }
            GeneratedLine { offset: offset.wrapping_sub(shift), file: file.clone(), line, text: None }
        };
        Ok(GeneratedBody {
            code: self.code(),
            lines: self.sound_entries().into_iter().flatten().map(line).collect(),
            unwind: self.tables(),
        })
    }

    /// Writers pad on either side of the code, or leave the code out.
    fn code(&self) -> Vec<u8> {
        let (bytes, size) = (self.code.cursor(self.order).slice(), self.addresses.end - self.addresses.start);
        let Some(padding) = (bytes.len() as u64).checked_sub(size) else { return Vec::new() };
        let is_padded_first = bytes[..padding as usize].iter().all(|&byte| byte == 0);
        bytes[if is_padded_first { padding as usize } else { 0 }..][..size as usize].to_vec()
    }

    fn tables(&self) -> Option<GeneratedUnwind> {
        let r = &mut self.unwind.as_ref()?.cursor(self.order);
        let (size, header_size, mapped) = (r.read_u64().ok()?, r.read_u64().ok()?, r.read_u64().ok()?);
        let data = r.slice().get(..usize::try_from(size).ok()?)?;
        let (eh_frame, header) = data.split_at(size.checked_sub(header_size)? as usize);
        (!eh_frame.is_empty()).then(|| GeneratedUnwind {
            eh_frame: eh_frame.into(),
            eh_frame_hdr: header.into(),
            is_mapped: mapped != 0,
        })
    }
}
