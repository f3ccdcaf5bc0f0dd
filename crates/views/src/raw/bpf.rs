//! The header's lines about the BPF programs that were loaded.

use std::collections::BTreeMap;

use ferf_abi::{ByteOrder, Malformed, Reader, printable};
use ferf_perfdata::Header;

use super::notation::HexBytes;

/// Offsets in the kernel's `struct bpf_prog_info`.
mod info {
    pub const ID: u64 = 4;
    pub const NAME: u64 = 64;
    pub const FUNCTION_COUNT: u64 = 104;
    pub const ADDRESSES: u64 = 112;
    pub const SIZES: u64 = 120;
    pub const BTF_ID: u64 = 128;
    pub const FUNCTION_INFO_SIZE: u64 = 132;
    pub const FUNCTION_INFOS: u64 = 136;
    pub const TAGS: u64 = 184;
}

pub fn write_type_ids(out: &mut Vec<u8>, header: &Header) {
    let blobs = type_blobs(header);
    if blobs.is_empty() {
        put!(out, "# btf info empty\n");
    }
    blobs.keys().for_each(|id| put!(out, "# btf info of id {id}\n"));
}

pub fn write_programs(out: &mut Vec<u8>, header: &Header) {
    let programs = by_id(&header.features.bpf_programs, header.order, |r| {
        let (info_size, arrays_size, _which_arrays) = (r.u32()?, r.u32()?, r.u64()?);
        let mut part = |size: u32| r.bytes(size.into()).map(|bytes| Reader::new(bytes, header.order));
        let program = Program { info: part(info_size)?, arrays: part(arrays_size)? };
        Ok((at(program.info, info::ID)?.u32()?, program))
    });
    if programs.is_empty() {
        put!(out, "# bpf_prog_info empty\n");
    }
    let names: BTreeMap<_, _> = type_blobs(header)
        .into_iter()
        .filter_map(|(id, blob)| Some((id, TypeNames::parse(blob).ok()?)))
        .collect();
    for (id, program) in programs {
        if program.write(out, id, &names).is_err() {
            put!(out, "# bpf_prog_info {id}: incomplete\n");
        }
    }
}

fn type_blobs(header: &Header) -> BTreeMap<u32, Reader<'_>> {
    by_id(&header.features.bpf_types, header.order, |r| {
        let (id, size) = (r.u32()?, r.u32()?);
        Ok((id, Reader::new(r.bytes(size.into())?, header.order)))
    })
}

/// The entries of a section that starts with their count, as far as they can be read.
fn by_id<'a, T>(
    section: &'a Option<Vec<u8>>,
    order: ByteOrder,
    entry: impl Fn(&mut Reader<'a>) -> Result<(u32, T), Malformed>,
) -> BTreeMap<u32, T> {
    let r = &mut Reader::new(section.as_deref().unwrap_or_default(), order);
    (0..r.u32().unwrap_or(0)).map_while(|_| entry(r).ok()).collect()
}

fn at(mut r: Reader<'_>, offset: u64) -> Result<Reader<'_>, Malformed> {
    r.bytes(offset).map(|_| r)
}

/// A `bpf_prog_info`, whose pointers perf has turned into offsets in `arrays`.
struct Program<'a> {
    info: Reader<'a>,
    arrays: Reader<'a>,
}

impl<'a> Program<'a> {
    fn element(&self, array: u64, index: u32, size: u32) -> Result<Reader<'a>, Malformed> {
        at(at(self.arrays, at(self.info, array)?.u64()?)?, u64::from(index) * u64::from(size))
    }

    fn write(
        &self,
        out: &mut Vec<u8>,
        id: u32,
        names: &BTreeMap<u32, TypeNames<'a>>,
    ) -> Result<(), Malformed> {
        let count = at(self.info, info::FUNCTION_COUNT)?.u32()?;
        let names = names.get(&at(self.info, info::BTF_ID)?.u32()?);
        if count != 1 {
            put!(out, "# bpf_prog_info {id}:\n");
        }
        for index in 0..count {
            let name = match names {
                Some(names) => {
                    let size = at(self.info, info::FUNCTION_INFO_SIZE)?.u32()?;
                    names.get(at(self.element(info::FUNCTION_INFOS, index, size)?, 4)?.u32()?)?
                }
                None if count == 1 => at(self.info, info::NAME)?.text(16)?,
                None => b"F",
            };
            let tag = HexBytes(self.element(info::TAGS, index, 8)?.bytes(8)?);
            let address = self.element(info::ADDRESSES, index, 8)?.u64()?;
            let size = self.element(info::SIZES, index, 4)?.u32()?;
            let label =
                if count == 1 { format!("bpf_prog_info {id}") } else { format!("\tsub_prog {index}") };
            let (joint, name) = (if name.is_empty() { "" } else { "_" }, printable(name));
            put!(out, "# {label}: bpf_prog_{tag}{joint}{name} addr {address:#x} size {size}\n");
        }
        Ok(())
    }
}

/// The name of each type in a BTF blob.
struct TypeNames<'a> {
    /// Offsets in `strings`, by type id.
    offsets: Vec<u32>,
    strings: Reader<'a>,
}

impl<'a> TypeNames<'a> {
    /// The kernel's limit on the length of a symbol.
    const LONGEST: usize = 512;

    fn parse(blob: Reader<'a>) -> Result<Self, Malformed> {
        let header = &mut at(blob, 4)?;
        let body = at(blob, header.u32()?.into())?;
        let mut section =
            || Ok(Reader::new(at(body, header.u32()?.into())?.bytes(header.u32()?.into())?, blob.order()));
        let (mut types, strings) = (section()?, section()?);
        let mut offsets = vec![0];
        while !types.rest().is_empty() {
            let (name, info, _size) = (types.u32()?, types.u32()?, types.u32()?);
            let members = u64::from(info & 0xffff);
            // What follows a type depends on its kind, numbered as BTF_KIND_* in the kernel's btf.h.
            types.bytes(match info >> 24 & 0x1f {
                1 | 14 | 17 => 4,
                3 => 12,
                4 | 5 | 15 | 19 => 12 * members,
                6 | 13 => 8 * members,
                _ => 0,
            })?;
            offsets.push(name);
        }
        Ok(Self { offsets, strings })
    }

    fn get(&self, type_id: u32) -> Result<&'a [u8], Malformed> {
        let offset = self.offsets.get(type_id as usize).ok_or(Malformed::Short)?;
        let mut name = at(self.strings, (*offset).into())?;
        name.text(name.rest().len().min(Self::LONGEST) as u64)
    }
}
