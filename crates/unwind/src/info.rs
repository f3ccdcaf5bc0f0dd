//! One binary's unwind tables, and finding the entry for an address in them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ferf_binaries::{Binary, GeneratedFunction, Image, Missing, Origin};
use gimli::{BaseAddresses, CieOrFde, DebugFrame, EhFrame, Endianity, RunTimeEndian, UnwindSection, Vendor};

use crate::Arch;
use crate::dwarf::{Bytes, Description, Fde, Table, byte_order};
use crate::imports::Imports;

/// Where a loaded section is. Asking for it by name at every address would be slow.
#[derive(Clone, Copy)]
struct Extent {
    address: u64,
    size: usize,
}

impl Extent {
    fn of(image: &Image, name: &str) -> Option<Self> {
        image.section(name).map(|section| Self { address: section.address, size: section.data.len() })
    }

    fn bytes(self, image: &Image) -> Option<&[u8]> {
        image.bytes_at(self.address, self.size)
    }
}

/// The start of each function and the offset of its entry, in order.
type Index = Vec<(u64, usize)>;

/// The call frame information of one binary. It is read on first use and shared between threads.
pub struct CallFrameInfo {
    binary: Arc<Binary>,
    eh_frame_and_header: OnceLock<[Option<Extent>; 2]>,
    eh_frame_index: OnceLock<Index>,
    debug_frame_index: OnceLock<Index>,
    imports: OnceLock<Imports>,
}

impl CallFrameInfo {
    /// Wraps a binary. Nothing is read yet.
    pub fn new(binary: Arc<Binary>) -> Self {
        Self {
            binary,
            eh_frame_and_header: OnceLock::new(),
            eh_frame_index: OnceLock::new(),
            debug_frame_index: OnceLock::new(),
            imports: OnceLock::new(),
        }
    }

    /// The DWARF register and the distance from it that give the frame address at a virtual address.
    pub fn frame_address(&self, address: u64) -> Option<(u16, i64)> {
        let image = self.image().ok()?;
        self.describe(image, Arch::from_elf_machine(image.machine())?, address)?.frame_address(address)
    }

    pub(crate) fn image(&self) -> Result<&Image, Missing> {
        self.binary.image()
    }

    pub(crate) fn generated(&self) -> Option<&GeneratedFunction> {
        match self.binary.origin() {
            Origin::Generated(function) => Some(function),
            _ => None,
        }
    }

    /// The code from an offset on, as far as it is at hand.
    pub(crate) fn code_from(&self, offset: u64) -> Option<&[u8]> {
        match self.generated() {
            Some(function) => {
                function.body().ok()?.code.get(usize::try_from(offset.checked_sub(function.address)?).ok()?..)
            }
            None => self
                .image()
                .ok()
                .and_then(|image| image.bytes_at(image.address_of_offset(offset)?, usize::MAX)),
        }
    }

    pub(crate) fn imports(&self, image: &Image) -> &Imports {
        self.imports.get_or_init(|| Imports::read(image))
    }

    /// The addresses of the described function that holds `address`.
    pub(crate) fn function(&self, image: &Image, arch: Arch, address: u64) -> Option<Range<u64>> {
        let fde = self.describe(image, arch, address).filter(|found| found.fde.contains(address))?.fde;
        Some(fde.initial_address()..fde.end_address())
    }

    /// The entry that covers `address`, or else the nearest one before it.
    pub(crate) fn describe<'a>(&self, image: &'a Image, arch: Arch, address: u64) -> Option<Description<'a>> {
        match self.in_eh_frame(image, arch, address) {
            Some(found) if found.fde.contains(address) => Some(found),
            before => [before, self.in_debug_frame(image, arch, address)]
                .into_iter()
                .flatten()
                .filter(|found| found.fde.initial_address() <= address)
                .max_by_key(|found| (found.fde.contains(address), found.fde.initial_address())),
        }
    }

    fn in_eh_frame<'a>(&self, image: &'a Image, arch: Arch, address: u64) -> Option<Description<'a>> {
        let find = || [".eh_frame", ".eh_frame_hdr"].map(|name| Extent::of(image, name));
        let [frames, header] = *self.eh_frame_and_header.get_or_init(find);
        let (frames, order) = (frames?, byte_order(image.is_big_endian()));
        let mut section = EhFrame::new(frames.bytes(image)?, order);
        section.set_address_size(address_size(image));
        section.set_vendor(vendor(arch));
        let bases = BaseAddresses::default().set_eh_frame(frames.address);

        let by_header = || {
            let entry = search_header(header?.address, header?.bytes(image)?, order, address)?;
            usize::try_from(entry.checked_sub(frames.address)?).ok()
        };
        let by_index = || search(self.eh_frame_index.get_or_init(|| index(&section, &bases)), address);
        let offset = by_header().or_else(by_index)?;
        Some(Description { fde: parse(&section, &bases, offset)?, table: Table::Eh(section), bases })
    }

    fn in_debug_frame<'a>(&self, image: &'a Image, arch: Arch, address: u64) -> Option<Description<'a>> {
        let mut section =
            DebugFrame::new(image.section(".debug_frame")?.data, byte_order(image.is_big_endian()));
        section.set_address_size(address_size(image));
        section.set_vendor(vendor(arch));
        let bases = BaseAddresses::default();
        let offset = search(self.debug_frame_index.get_or_init(|| index(&section, &bases)), address)?;
        Some(Description { fde: parse(&section, &bases, offset)?, table: Table::Debug(section), bases })
    }
}

/// The entry that a runtime gave for an address in its function.
pub(crate) fn describe_generated(
    function: &GeneratedFunction,
    arch: Arch,
    address: u64,
) -> Option<Description<'_>> {
    let body = function.body().ok()?;
    let mut section =
        EhFrame::new(&body.unwind.as_ref()?.eh_frame, byte_order(function.machine.is_big_endian));
    section.set_address_size(if function.machine.is_64 { 8 } else { 4 });
    section.set_vendor(vendor(arch));
    let bases = BaseAddresses::default().set_eh_frame(function.address.wrapping_add(body.unwind_offset()));
    let fde = section.fde_for_address(&bases, address, EhFrame::cie_from_offset).ok()?;
    Some(Description { fde, table: Table::Eh(section), bases })
}

/// Searches the table in `.eh_frame_hdr`, if it has the one encoding that linkers write: pairs of 32-bit
/// offsets from the header. gimli reads any encoding, which made this a quarter of a new address's cost.
fn search_header(start: u64, header: &[u8], order: RunTimeEndian, address: u64) -> Option<u64> {
    let ([1, 0x1b, 0x03, 0x3b, _, _, _, _, count @ ..], table) = header.split_first_chunk::<12>()? else {
        return None;
    };
    let pairs = table.as_chunks::<8>().0.get(..order.read_u32(count) as usize)?;
    let follow = |offset: &[u8]| start.wrapping_add_signed(order.read_i32(offset).into());
    let after = pairs.partition_point(|pair| follow(&pair[..4]) <= address);
    Some(follow(&pairs.get(after.saturating_sub(1))?[4..]))
}

fn address_size(image: &Image) -> u8 {
    if image.is_64() { 8 } else { 4 }
}

fn vendor(arch: Arch) -> Vendor {
    if arch == Arch::Arm64 { Vendor::AArch64 } else { Vendor::Default }
}

fn parse<'a, S: UnwindSection<Bytes<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
) -> Option<Fde<'a>> {
    section.fde_from_offset(bases, offset.into(), S::cie_from_offset).ok()
}

fn index<'a, S: UnwindSection<Bytes<'a>>>(section: &S, bases: &BaseAddresses) -> Index {
    let entries = section.entries(bases).map_while(Result::ok).filter_map(|entry| match entry {
        CieOrFde::Fde(partial) => partial.parse(S::cie_from_offset).ok(),
        CieOrFde::Cie(_) => None,
    });
    // Linkers leave the entries of discarded functions at address zero.
    let live = entries.filter(|fde| fde.initial_address() != 0 && fde.len() != 0);
    let mut index: Index = live.map(|fde| (fde.initial_address(), fde.offset())).collect();
    index.sort_unstable();
    index
}

fn search(index: &Index, address: u64) -> Option<usize> {
    Some(index[..index.partition_point(|&(start, _)| start <= address)].last()?.1)
}
