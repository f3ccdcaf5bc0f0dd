//! Remembers the plan for each place in a binary, and works out those that are new.

use std::hash::{BuildHasher, Hash, Hasher};

use ferf_binaries::Image;
use foldhash::fast::RandomState;
use hashbrown::{HashMap, HashTable};

use crate::dwarf::{Context, Description};
use crate::info::describe_generated;
use crate::rule::{Cfa, Plan};
use crate::{Arch, CallFrameInfo, End, Located, exidx, idioms};

/// The cache starts afresh at these sizes, which take about 20 MB in all.
const MAX_PLACES: usize = 450_000;
const MAX_PLANS: usize = 1 << 15;
const MAX_ROWS: usize = 1 << 18;

/// An entry of more bytes is evaluated once and kept as a table, rather than replayed for each address.
const LONG_ENTRY: usize = 256;
/// No trampoline is longer, and some have an entry that does not describe the signal frame.
const SHORT_FUNCTION: u64 = 16;

/// A binary's id and an offset, in twelve bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(Rust, packed(4))]
struct Place {
    offset: u64,
    id: u32,
}

impl Hash for Place {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.offset ^ u64::from(self.id) << 32);
    }
}

/// Distinct plans. Millions of addresses share a few thousand, which stay in the CPU's cache.
#[derive(Default)]
struct Plans {
    list: Vec<Plan>,
    indices: HashTable<u32>,
    hasher: RandomState,
}

impl Plans {
    fn intern(&mut self, plan: Plan) -> u32 {
        let Self { list, indices, hasher } = self;
        let is_same = |&index: &u32| list[index as usize] == plan;
        let entry =
            indices.entry(hasher.hash_one(&plan), is_same, |&index| hasher.hash_one(&list[index as usize]));
        let index = *entry.or_insert(list.len() as u32).get();
        if index as usize == list.len() {
            list.push(plan);
        }
        index
    }
}

#[derive(Default)]
pub(crate) struct Cache {
    places: HashMap<Place, u32, RandomState>,
    plans: Plans,
    /// For each long function, by its start: where each row ends, and its plan.
    tables: HashMap<Place, Vec<(u64, u32)>, RandomState>,
    rows: usize,
    context: Context,
}

impl Cache {
    #[inline]
    pub fn plan(&mut self, located: &Located<'_>) -> &Plan {
        let Some(info) = located.info else { return &Plan::FramePointer };
        let place = Place { offset: located.offset, id: located.id };
        let index = match self.places.get(&place) {
            Some(&index) => index,
            None => self.add(place, info),
        };
        &self.plans.list[index as usize]
    }

    /// How the frame's address is found at a link address, if that is described.
    pub fn cfa(&mut self, info: &CallFrameInfo, image: &Image, arch: Arch, address: u64) -> Option<Cfa> {
        match info.describe(image, arch, address)?.plan_at(arch, address, &mut self.context) {
            Plan::Step(rule) => Some(rule.cfa),
            _ => None,
        }
    }

    #[inline(never)]
    fn add(&mut self, place: Place, info: &CallFrameInfo) -> u32 {
        if self.places.len() >= MAX_PLACES || self.plans.list.len() >= MAX_PLANS || self.rows >= MAX_ROWS {
            *self = Self::default();
        }
        let index = self.work_out(place, info).unwrap_or_else(|end| self.plans.intern(Plan::Stop(end)));
        self.places.insert(place, index);
        index
    }

    fn work_out(&mut self, place: Place, info: &CallFrameInfo) -> Result<u32, End> {
        if let Some(function) = info.generated() {
            let plan = Arch::from_elf_machine(function.machine.elf_machine).and_then(|arch| {
                Some(describe_generated(function, arch, place.offset)?.plan_at(
                    arch,
                    place.offset,
                    &mut self.context,
                ))
            });
            return Ok(self.plans.intern(plan.unwrap_or(Plan::FramePointer)));
        }
        let image = info.image().map_err(End::NoBinary)?;
        let arch = Arch::from_elf_machine(image.machine()).ok_or(End::NoRule)?;
        let address = image.address_of_offset(place.offset).ok_or(End::NoRule)?;
        let nearest = info.describe(image, arch, address);
        let covering = nearest.as_ref().filter(|nearest| nearest.fde.contains(address));
        let plan = if covering.is_none_or(|function| function.fde.len() <= SHORT_FUNCTION)
            && let Some(rule) = idioms::signal_return(image, arch, address)
        {
            Plan::Step(rule)
        } else if let Some(function) = covering {
            if function.fde.entry_len() > LONG_ENTRY {
                return self.look_up_row(place.id, function, arch, address);
            }
            function.plan_at(arch, address, &mut self.context)
        } else if arch == Arch::Arm
            && let Some(plan) = exidx::plan(image, address)
        {
            plan
        } else {
            idioms::undescribed(image, arch, address, nearest.map(|nearest| nearest.fde.initial_address()))
        };
        Ok(self.plans.intern(plan))
    }

    fn look_up_row(
        &mut self,
        id: u32,
        function: &Description<'_>,
        arch: Arch,
        address: u64,
    ) -> Result<u32, End> {
        let table =
            self.tables.entry(Place { offset: function.fde.initial_address(), id }).or_insert_with(|| {
                let mut table = Vec::new();
                function.each_plan(arch, &mut self.context, |end, plan| {
                    table.push((end, self.plans.intern(plan)))
                });
                self.rows += table.len();
                table
            });
        let row = table.get(table.partition_point(|&(end, _)| end <= address));
        row.map(|&(_, plan)| plan).ok_or(End::BadRule)
    }
}
