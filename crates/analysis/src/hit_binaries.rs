//! Which binaries a recording's samples fall in, and which it maps.

use std::sync::Arc;

use ferf_abi::sideband::Mmap;
use ferf_abi::{CpuMode, Description, Source};
use ferf_binaries::{Binary, Origin, SearchOptions};
use foldhash::{HashMap, HashSet};

use crate::object::Objects;
use crate::{Detail, Error, Options, Profile, Summary};

/// A binary that samples or their stacks fall in.
pub struct HitBinary {
    /// The binary.
    pub binary: Arc<Binary>,
    /// The share of the samples that do, from 0 to 1.
    pub share: f64,
}

/// Finds the binaries of a recording's mappings, for those who read its records themselves.
pub struct MappedBinaries {
    objects: Objects,
    seen: HashSet<u32>,
}

impl MappedBinaries {
    /// For a recording with this description.
    pub fn new(description: &Description, search: &SearchOptions) -> Self {
        Self { objects: Objects::new(description, search), seen: HashSet::default() }
    }

    /// The bytes of the jitdump that `mmap` maps.
    pub fn read_jit_dump(&self, mmap: &Mmap<'_>) -> Result<Vec<u8>, ferf_binaries::Missing> {
        self.objects.read_jit_dump(mmap)
    }

    /// The binary whose code `mmap` maps, unless an earlier mapping had it.
    pub fn first_mapped_by(&mut self, mmap: &Mmap<'_>) -> Option<Arc<Binary>> {
        let object = match mmap.mode {
            CpuMode::Kernel => self.objects.for_kernel_mapping(mmap),
            CpuMode::User | CpuMode::Unknown if mmap.is_code && !mmap.is_anonymous() => {
                self.objects.for_user_mapping(mmap)
            }
            _ => return None,
        };
        object.binary().filter(|_| self.seen.insert(object.id())).cloned()
    }
}

/// Reads a whole recording, and returns its binaries in the order in which they were first mapped.
/// Generated functions, which have no files, are left out.
pub fn hit_binaries(
    source: &mut dyn Source,
    options: &Options,
    stacks: bool,
) -> Result<(Vec<HitBinary>, Summary), Error> {
    let profile = Profile::fold(source, options, Detail { stacks, ..Detail::default() })?;
    let total = profile.kept_samples() as f64;
    // Each with the last entry that counted, since a stack may enter a binary many times.
    let mut hits = HashMap::default();
    for (number, (key, weight)) in profile.entries.iter().enumerate() {
        let frames = profile.stack_of(key).chain([key.instruction]);
        for object in frames.filter_map(|frame| profile.frames.get(frame).object) {
            let Some(binary) = object.binary() else { continue };
            if matches!(binary.origin(), Origin::Generated(_)) {
                continue;
            }
            let (hit, last) = hits
                .entry(object.id())
                .or_insert_with(|| (HitBinary { binary: binary.clone(), share: 0.0 }, None));
            if last.replace(number) != Some(number) {
                hit.share += weight.samples as f64 / total;
            }
        }
    }
    let mut hits: Vec<_> = hits.into_iter().collect();
    hits.sort_by_key(|(id, _)| *id);
    Ok((hits.into_iter().map(|(_, (hit, _))| hit).collect(), profile.summary))
}
