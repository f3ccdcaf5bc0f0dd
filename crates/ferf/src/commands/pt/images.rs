//! The code that `pt decode --image` names, by address space.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use object::{Architecture, Object, ObjectSegment};

const PAGE_SIZE: u64 = 4096;

/// A number in hexadecimal, with or without `0x`.
pub fn hexadecimal(text: &str) -> Result<u64, String> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(digits, 16).map_err(|_| format!("{text:?} is not a hexadecimal number of 64 bits"))
}

/// A value of CR3 as the user gives it, which may have a process-context id and flags.
#[derive(Clone, Copy, PartialEq)]
pub struct Cr3(u64);

impl Cr3 {
    pub fn parse(text: &str) -> Result<Self, String> {
        Ok(Self(hexadecimal(text)? & ((1 << 52) - 1)))
    }

    /// Only PAE paging has table addresses in bits 5 to 11.
    pub fn matches(self, traced: Option<u64>) -> bool {
        traced.is_some_and(|traced| traced == self.0 & !0x1f || traced == self.0 & !(PAGE_SIZE - 1))
    }
}

/// `FILE@ADDRESS[,cr3=VALUE]`.
#[derive(Clone)]
pub struct Placement {
    path: PathBuf,
    address: u64,
    cr3: Option<Cr3>,
}

impl Placement {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (path, place) =
            text.rsplit_once('@').ok_or("write FILE@ADDRESS; @0 leaves an ELF file where it was linked")?;
        let (address, cr3) =
            place.split_once(",cr3=").map_or((place, None), |(address, cr3)| (address, Some(cr3)));
        Ok(Self { path: path.into(), address: hexadecimal(address)?, cr3: cr3.map(Cr3::parse).transpose()? })
    }

    pub fn read(&self) -> anyhow::Result<Vec<u8>> {
        std::fs::read(&self.path).with_context(|| format!("cannot read {}", self.path.display()))
    }

    fn segments<'a>(&self, file: &'a [u8]) -> anyhow::Result<Vec<(u64, &'a [u8])>> {
        let mut segments = vec![(self.address, file)];
        if file.starts_with(b"\x7fELF") {
            let elf = object::File::parse(file).context("it is a damaged ELF file")?;
            let is_x86 = matches!(
                elf.architecture(),
                Architecture::I386 | Architecture::X86_64 | Architecture::X86_64_X32
            );
            ensure!(is_x86, "it is not x86 code");
            let lowest = elf.segments().map(|segment| segment.address()).min();
            let lowest = lowest.context("it has nothing to load; give the linked program or library")?;
            let shift =
                if self.address == 0 { 0 } else { self.address.wrapping_sub(lowest & !(PAGE_SIZE - 1)) };
            let loaded =
                elf.segments().map(|segment| Ok((segment.address().wrapping_add(shift), segment.data()?)));
            segments = loaded.collect::<object::Result<_>>().context("it is a damaged ELF file")?;
        }
        segments.retain(|(_, bytes)| !bytes.is_empty());
        ensure!(
            segments.iter().all(|(start, bytes)| start.checked_add(bytes.len() as u64 - 1).is_some()),
            "it would end past the highest address"
        );
        Ok(segments)
    }
}

/// Bytes by their first address, with no overlap.
#[derive(Default)]
struct Memory<'a>(BTreeMap<u64, &'a [u8]>);

impl<'a> Memory<'a> {
    fn bytes(&self, address: u64) -> &'a [u8] {
        let before = self.0.range(..=address).next_back();
        before
            .and_then(|(start, bytes)| bytes.get(usize::try_from(address - start).ok()?..))
            .unwrap_or_default()
    }

    /// Hides what was there.
    fn lay(&mut self, start: u64, bytes: &'a [u8]) {
        let last = start + (bytes.len() as u64 - 1);
        if let Some(end) = last.checked_add(1).filter(|&end| !self.bytes(end).is_empty()) {
            self.0.insert(end, self.bytes(end));
        }
        self.0.extract_if(start..=last, |_, _| true).for_each(drop);
        if let Some((before, kept)) = self.0.range_mut(..start).next_back() {
            *kept = &kept[..(kept.len() as u64).min(start - before) as usize];
        }
        self.0.insert(start, bytes);
    }
}

/// Space 0 has the images that are tied to no CR3. Each other has those and, over them, one CR3's.
pub struct Images<'a>(Vec<(Option<Cr3>, Memory<'a>)>);

impl<'a> Images<'a> {
    /// `files` has the contents of each placement's file.
    pub fn new(placements: &[Placement], files: &'a [Vec<u8>]) -> anyhow::Result<Self> {
        let mut spaces = vec![(None, Memory::default())];
        let mut images: Vec<_> = placements.iter().zip(files).collect();
        images.sort_by_key(|(placement, _)| placement.cr3.is_some());
        for (placement, file) in images {
            let index = spaces.iter().position(|(cr3, _)| *cr3 == placement.cr3).unwrap_or_else(|| {
                spaces.push((placement.cr3, Memory(spaces[0].1.0.clone())));
                spaces.len() - 1
            });
            let segments = placement
                .segments(file)
                .with_context(|| format!("cannot load {}", placement.path.display()))?;
            segments.into_iter().for_each(|(start, bytes)| spaces[index].1.lay(start, bytes));
        }
        Ok(Self(spaces))
    }

    pub fn space(&self, traced: Option<u64>) -> u64 {
        self.0.iter().position(|(cr3, _)| cr3.is_some_and(|cr3| cr3.matches(traced))).unwrap_or(0) as u64
    }

    pub fn bytes(&self, space: u64, address: u64) -> &'a [u8] {
        self.0[space as usize].1.bytes(address)
    }
}
