//! Finds which binaries a recording's samples fall in, at the cost of one comparison for most frames.
//!
//! It ignores which process an address is in, and so needs no timeline and no order. Where processes have
//! different binaries at one address, both count as hit, which costs only a spare copy.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_abi::{ByteOrder, CpuMode, EventSet, RecordType, Records, Sideband};
use ferf_binaries::Origin;

const PAGE_BITS: u32 = 12;
/// Mappings are filed under each region of this many bits that they touch.
const REGION_BITS: u32 = 24;
const RECENT_PAGES: usize = 4096;
/// A binary that is mapped this often counts as hit, so that its mappings need not be remembered.
const MOST_MAPPINGS: u32 = 1024;

pub struct Hits {
    events: EventSet,
    /// Traces, and stacks that are stored as copies, may pass through any binary.
    counts_all: bool,
    /// Pages that were hit lately. A sample can also come before its mapping, from another CPU's ring.
    recent: Box<[u64; RECENT_PAGES]>,
    numbers: HashMap<Vec<u8>, usize>,
    /// By number: the binary, until it is hit, and how often it has been mapped.
    binaries: Vec<(Option<Origin>, u32)>,
    /// The pages and numbers of mappings that have not been hit, by region.
    waiting: HashMap<u64, Vec<(Range<u64>, usize)>>,
}

impl Hits {
    pub fn new(events: EventSet, counts_all: bool) -> Self {
        Self {
            counts_all: counts_all || events.iter().any(|event| event.attr.has_stack_copy()),
            events,
            recent: Box::new([0; RECENT_PAGES]),
            numbers: HashMap::new(),
            binaries: Vec::new(),
            waiting: HashMap::new(),
        }
    }

    /// Reports each binary the first time that it is hit.
    pub fn find(&mut self, records: &[u8], found: &mut dyn FnMut(Origin)) {
        for (_, record) in Records::new(records, ByteOrder::NATIVE) {
            if record.kind == RecordType::SAMPLE && !self.counts_all {
                let Ok((_, sample)) = self.events.sample(&record) else { continue };
                self.hit(sample.ip, found);
                sample.callchain.iter().for_each(|address| self.hit(address, found));
                let branches = sample.branches.iter().flat_map(|branch| [branch.from, branch.to]);
                branches.for_each(|address| self.hit(address, found));
            } else if record.kind == RecordType::MMAP2
                && let Ok(Some(Sideband::Mmap(mmap))) = Sideband::parse(&record)
            {
                self.map(&mmap, found);
            }
        }
    }

    #[inline]
    fn hit(&mut self, address: u64, found: &mut dyn FnMut(Origin)) {
        let page = address >> PAGE_BITS;
        if std::mem::replace(&mut self.recent[page as usize % RECENT_PAGES], page) != page
            && let Some(mappings) = self.waiting.get_mut(&(address >> REGION_BITS))
        {
            for (_, number) in mappings.extract_if(.., |(pages, _)| pages.contains(&page)) {
                self.binaries[number].0.take().map(&mut *found);
            }
        }
    }

    fn map(&mut self, mmap: &Mmap<'_>, found: &mut dyn FnMut(Origin)) {
        let (FileIdentity::BuildId(id), true) = (mmap.identity, mmap.is_code) else { return };
        let number = *self.numbers.entry(id.to_vec()).or_insert_with(|| {
            self.binaries.push((origin(mmap, id), 0));
            self.binaries.len() - 1
        });
        let (origin @ Some(_), mappings) = &mut self.binaries[number] else { return };
        *mappings += 1;
        let last = mmap.start.saturating_add(mmap.len.saturating_sub(1));
        let pages = mmap.start >> PAGE_BITS..(last >> PAGE_BITS) + 1;
        if self.counts_all || *mappings > MOST_MAPPINGS || self.recent.iter().any(|page| pages.contains(page))
        {
            origin.take().map(found);
            return;
        }
        for region in mmap.start >> REGION_BITS..=last >> REGION_BITS {
            self.waiting.entry(region).or_default().push((pages.clone(), number));
        }
    }
}

/// Modules are named from the kernel's list, and generated code from the recording itself.
fn origin(mmap: &Mmap<'_>, id: &[u8]) -> Option<Origin> {
    let build_id = Some(id.to_vec());
    match mmap.path {
        path if path.starts_with(b"[kernel.kallsyms]") => Some(Origin::Kernel { build_id, reference: None }),
        _ if mmap.mode != CpuMode::User || mmap.is_anonymous() => None,
        b"[vdso]" => Some(Origin::Vdso { build_id, is_32_bit: false }),
        path => Some(Origin::File { path: OsStr::from_bytes(path).into(), build_id, inode: None }),
    }
}
