//! Distinct frames, numbered and stored compactly, since a build of a large program has millions.

use std::sync::Arc;

use ferf_abi::CpuMode;
use rayon::prelude::*;

use crate::intern::Index;
use crate::{Frame, Object};

/// The number of a [`Frame`] in the table that made it.
pub type FrameId = u32;

const NO_OBJECT: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
struct Site {
    offset: u64,
    address: u64,
    object: u32,
    mode: CpuMode,
    is_return: bool,
    has_one_address: bool,
}

impl Site {
    #[inline]
    fn key(&self) -> (u32, u64, CpuMode, bool) {
        (self.object, self.offset, self.mode, self.is_return)
    }

    #[inline]
    fn meet(&mut self, again: &Self) {
        self.has_one_address &= again.has_one_address && self.address == again.address;
    }
}

#[derive(Debug, Default)]
pub(crate) struct Frames {
    sites: Vec<Site>,
    /// By id; only those that some frame is in.
    objects: Vec<Option<Arc<Object>>>,
}

impl Frames {
    pub fn len(&self) -> usize {
        self.sites.len()
    }

    #[inline]
    pub fn get(&self, id: FrameId) -> Frame<'_> {
        let Site { offset, address, object, mode, is_return, has_one_address } = self.sites[id as usize];
        let object = self.objects.get(object as usize).and_then(Option::as_ref);
        Frame { object, offset, mode, is_return, address: has_one_address.then_some(address) }
    }

    /// The last frame in each object, of frames that are in order.
    pub fn last_of_each_object(&self) -> Vec<FrameId> {
        let mut end = 0;
        let last = |same: &[Site]| {
            end += same.len() as FrameId;
            end - 1
        };
        self.sites.chunk_by(|a, b| a.object == b.object).map(last).collect()
    }

    /// Merges the workers' frames, in order of object and offset. Also gives each worker's new numbers.
    pub fn merge(parts: Vec<Self>) -> (Self, Vec<Vec<FrameId>>) {
        let mut merged = Self::default();
        let mut numbers: Vec<Vec<FrameId>> = parts.iter().map(|part| vec![0; part.len()]).collect();
        let mut all = Vec::with_capacity(parts.iter().map(Self::len).sum());
        for (worker, part) in (0_u32..).zip(parts) {
            part.objects.iter().flatten().for_each(|object| _ = merged.keep(object));
            all.extend((0_u32..).zip(part.sites).map(|(id, site)| (site, worker, id)));
        }
        all.par_sort_unstable_by_key(|(site, ..)| site.key());
        for (site, worker, id) in all {
            match merged.sites.last_mut() {
                Some(last) if last.key() == site.key() => last.meet(&site),
                _ => merged.sites.push(site),
            }
            numbers[worker as usize][id as usize] = merged.len() as FrameId - 1;
        }
        (merged, numbers)
    }

    /// Returns whether the object is new here.
    fn keep(&mut self, object: &Arc<Object>) -> bool {
        let id = object.id as usize;
        self.objects.resize(self.objects.len().max(id + 1), None);
        self.objects[id].is_none() && self.objects[id].replace(object.clone()).is_none()
    }
}

/// Numbers frames as one worker meets them.
#[derive(Debug, Default)]
pub(crate) struct FrameTable {
    pub frames: Frames,
    index: Index,
}

impl FrameTable {
    pub fn intern(
        &mut self,
        object: Option<&Arc<Object>>,
        offset: u64,
        mode: CpuMode,
        is_return: bool,
        address: u64,
    ) -> FrameId {
        let site = Site {
            offset,
            address,
            object: object.map_or(NO_OBJECT, |object| object.id),
            mode,
            is_return,
            has_one_address: true,
        };
        let sites = &mut self.frames.sites;
        let id = self.index.find_or_add(site.key(), sites.len(), |id| sites[id as usize].key() == site.key());
        match sites.get_mut(id as usize) {
            Some(known) => known.meet(&site),
            None => {
                sites.push(site);
                object.into_iter().filter(|object| self.frames.keep(object)).for_each(Object::prefetch);
            }
        }
        id
    }

    pub fn clear(&mut self) {
        self.frames.sites.clear();
        self.index.clear();
    }
}
