//! Programs and their BTF by id, as feature sections and as HEADER_FEATURE records among the samples.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use super::Program;
use crate::{ByteOrder, Malformed, Reader, Record, RecordType, Writer};

// The numbers of the two features.
const PROGRAMS: u64 = 25;
const TYPES: u64 = 26;
/// perf refuses a section with more entries.
const MOST_ENTRIES: usize = 131_072;
/// Follows the count of an empty section, after which perf reads nothing, to carry a piece of a large one.
const PIECE_MAGIC: &[u8] = b"FERFPRT1";
const PIECE_SIZE: usize = 60 << 10;

/// The BPF programs that a recording has told of.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    programs: BTreeMap<u32, Arc<Program>>,
    types: BTreeMap<u32, Arc<[u8]>>,
    /// The number of programs that use each BTF.
    users: BTreeMap<u32, u32>,
    /// The start of a section that is coming in pieces, and their records.
    partial: Vec<u8>,
    partial_records: Vec<u8>,
}

impl Catalog {
    /// Reads the BPF_PROG_INFO and BPF_BTF sections, as far as they are whole.
    pub fn from_sections(programs: Option<&[u8]>, types: Option<&[u8]>, order: ByteOrder) -> Self {
        let mut catalog = Self::default();
        for (feature, section) in [(PROGRAMS, programs), (TYPES, types)] {
            let _ = catalog.read_section(feature, Reader::new(section.unwrap_or_default(), order));
        }
        catalog
    }

    /// The BPF_PROG_INFO and BPF_BTF sections, where they are not empty.
    pub fn to_sections(&self, order: ByteOrder) -> [Option<Vec<u8>>; 2] {
        [
            (!self.programs.is_empty()).then(|| programs_section(self.programs.values(), order)),
            (!self.types.is_empty()).then(|| types_section(self.types.iter(), order)),
        ]
    }

    /// Every program, by id.
    pub fn programs(&self) -> &BTreeMap<u32, Arc<Program>> {
        &self.programs
    }

    /// Every BTF, by id.
    pub fn types(&self) -> &BTreeMap<u32, Arc<[u8]>> {
        &self.types
    }

    /// Adds a program, with its BTF if that is new, and appends the records that tell a reader the same.
    pub fn add(&mut self, program: Program, types: Option<Vec<u8>>, order: ByteOrder, out: &mut Vec<u8>) {
        if let Some(types) = types.map(Arc::from) {
            write_records(
                TYPES,
                &types_section([(&program.types_id(), &types)].into_iter(), order),
                order,
                out,
            );
            self.types.insert(program.types_id(), types);
        }
        let program = Arc::new(program);
        write_records(PROGRAMS, &programs_section([&program].into_iter(), order), order, out);
        self.insert(program);
    }

    /// Forgets a program, and its BTF if no other uses that.
    pub fn remove(&mut self, id: u32) {
        let Some(types) = self.programs.remove(&id).map(|program| program.types_id()) else { return };
        let users = self.users.entry(types).or_insert(1);
        *users -= 1;
        if *users == 0 {
            self.users.remove(&types);
            self.types.remove(&types);
        }
    }

    /// Takes what a record tells of programs. One of any other type is ignored.
    pub fn note(&mut self, record: &Record<'_>) -> Result<(), Malformed> {
        let mut body = record.body();
        let (RecordType::HEADER_FEATURE, Ok(feature @ (PROGRAMS | TYPES))) = (record.kind, body.u64()) else {
            return Ok(());
        };
        let Some(piece) = body.rest().strip_prefix(&[0; 4]).and_then(|rest| rest.strip_prefix(PIECE_MAGIC))
        else {
            return if body.rest().is_empty() { Ok(()) } else { self.read_section(feature, body) };
        };
        let r = &mut Reader::new(piece, record.order);
        let (offset, total, len) = (r.u32()? as usize, r.u32()? as usize, r.u32()?);
        if offset == 0 {
            (self.partial, self.partial_records) = Default::default();
        } else if offset != self.partial.len() {
            return Err(Malformed::Short);
        }
        self.partial.extend_from_slice(r.bytes(len.into())?);
        if self.partial.len() < total {
            self.partial_records.extend_from_slice(record.bytes);
            return Ok(());
        }
        self.partial_records = Vec::new();
        let section = mem::take(&mut self.partial);
        self.read_section(feature, Reader::new(&section, record.order))
    }

    /// Appends records that tell a reader all that this catalog knows.
    pub fn write_records(&self, order: ByteOrder, out: &mut Vec<u8>) {
        for types in &self.types {
            write_records(TYPES, &types_section([types].into_iter(), order), order, out);
        }
        for program in self.programs.values() {
            write_records(PROGRAMS, &programs_section([program].into_iter(), order), order, out);
        }
        out.extend_from_slice(&self.partial_records);
    }

    fn insert(&mut self, program: Arc<Program>) {
        self.programs.entry(program.id()).or_insert_with(|| {
            *self.users.entry(program.types_id()).or_default() += 1;
            program
        });
    }

    fn read_section(&mut self, feature: u64, mut r: Reader<'_>) -> Result<(), Malformed> {
        for _ in 0..r.u32()? {
            if feature == PROGRAMS {
                self.insert(Program::read(&mut r)?.into());
            } else {
                let (id, size) = (r.u32()?, r.u32()?);
                let types = r.bytes(size.into())?;
                self.types.entry(id).or_insert_with(|| types.into());
            }
        }
        Ok(())
    }
}

fn section<T>(
    entries: impl ExactSizeIterator<Item = T>,
    order: ByteOrder,
    write: impl Fn(T, &mut Writer<'_>),
) -> Vec<u8> {
    let (mut bytes, entries) = (Vec::new(), entries.take(MOST_ENTRIES));
    let w = &mut Writer::new(&mut bytes, order);
    w.u32(entries.len() as u32);
    entries.for_each(|entry| write(entry, w));
    bytes
}

fn programs_section<'a>(
    programs: impl ExactSizeIterator<Item = &'a Arc<Program>>,
    order: ByteOrder,
) -> Vec<u8> {
    section(programs, order, |program, w| program.write(w))
}

fn types_section<'a>(
    all: impl ExactSizeIterator<Item = (&'a u32, &'a Arc<[u8]>)>,
    order: ByteOrder,
) -> Vec<u8> {
    section(all, order, |(&id, types), w| _ = w.u32(id).u32(types.len() as u32).bytes(types))
}

fn write_records(feature: u64, section: &[u8], order: ByteOrder, out: &mut Vec<u8>) {
    let mut write = |fill: &dyn Fn(&mut Writer<'_>)| {
        Record::write(out, order, RecordType::HEADER_FEATURE, 0, |w| fill(w.u64(feature)))
    };
    if write(&|w| _ = w.bytes(section)) {
        return;
    }
    for (number, piece) in section.chunks(PIECE_SIZE).enumerate() {
        write(&|w| {
            w.u32(0).bytes(PIECE_MAGIC).u32((number * PIECE_SIZE) as u32).u32(section.len() as u32);
            w.u32(piece.len() as u32).bytes(piece);
        });
    }
}
