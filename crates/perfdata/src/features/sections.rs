//! The sections that have a structure of their own.

use ferf_abi::sideband::BuildId;
use ferf_abi::{Attr, Event, Malformed, Reader, Record, Writer};

use super::wire::{Wire, read_items, wire_structs, write_items};
use super::{Features, Payload};

wire_structs! {
    /// How many CPUs the machine has.
    CpuCounts { available: u32, online: u32 }

    /// One NUMA node. CPUs, here and elsewhere, are listed as sysfs lists them: `0-3,8`.
    NumaNode { id: u32, total_kb: u64, free_kb: u64, cpus: String }

    /// The attr type that a PMU had.
    PmuMapping { kind: u32, name: String }

    /// A run of events that form a group.
    GroupDescription {
        /// [`Self::NO_NAME`] if it has none.
        name: String,
        leader: u32,
        members: u32,
    }

    /// One CPU cache.
    Cache { level: u32, line_size: u32, sets: u32, ways: u32, kind: String, size: String, cpus: String }

    /// Every CPU cache.
    Caches { version: u32, caches: Vec<Cache> }

    /// How the records are compressed.
    Compression {
        version: u32,
        /// [`Self::ZSTD`] is the only one.
        method: u32,
        level: i32,
        ratio: u32,
        /// The room that a reader needs for the contents of one record.
        buffer_size: u32,
    }

    /// One moment, by the wall clock and by the clock of the samples.
    ClockData {
        /// Always 1.
        version: u32,
        clockid: i32,
        wall_ns: u64,
        clock_ns: u64,
    }

    /// The CPUs that one core PMU of a hybrid machine covers.
    HybridNode { pmu: String, cpus: String }

    /// The names and values in a PMU's `caps` folder.
    PmuCapabilities { capabilities: Vec<(String, String)>, pmu: String }

    /// The recorded machine, as an ELF header describes it.
    ElfMachine { machine: u32, flags: u32 }

    /// The memory blocks of one NUMA node.
    MemoryNode { id: u64, size: u64, blocks: Bitmap }
}

impl GroupDescription {
    /// What perf stores for a group without a name.
    pub const NO_NAME: &str = "{anon_group}";
}

impl Compression {
    /// The method number of zstd.
    pub const ZSTD: u32 = 1;
}

/// A set of small numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bitmap {
    /// The number of bits.
    pub len: u64,
    /// The bits, lowest first.
    pub words: Vec<u64>,
}

impl Wire for Bitmap {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let len = r.u64()?;
        Ok(Self { len, words: read_items(r, len.div_ceil(64))? })
    }

    fn write(&self, w: &mut Writer<'_>) {
        write_items(&self.words, w.u64(self.len));
    }
}

/// Which NUMA node each block of physical memory belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemoryTopology {
    /// Bytes in a block.
    pub block_size: u64,
    /// The nodes.
    pub nodes: Vec<MemoryNode>,
}

impl Wire for MemoryTopology {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (_version, block_size, count) = (r.u64()?, r.u64()?, r.u64()?);
        Ok(Self { block_size, nodes: read_items(r, count)? })
    }

    fn write(&self, w: &mut Writer<'_>) {
        write_items(&self.nodes, w.u64(1).u64(self.block_size).u64(self.nodes.len() as u64));
    }
}

/// Which CPUs share a socket, a die or a core. Older perfs leave the later fields empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuTopology {
    /// The CPUs of each socket.
    pub sockets: Vec<String>,
    /// The CPUs of each core.
    pub cores: Vec<String>,
    /// A core id and a socket id for each of [`CpuCounts::available`]; -1 for a CPU that is offline.
    pub core_and_socket_ids: Vec<(i32, i32)>,
    /// The CPUs of each die, if the machine reports dies.
    pub dies: Vec<String>,
    /// A die id for each CPU, if there are dies.
    pub die_ids: Vec<i32>,
}

impl Payload for CpuTopology {
    fn decode(r: &mut Reader<'_>, earlier: &Features) -> Result<Self, Malformed> {
        let cpus = earlier.cpu_counts.as_ref().map_or(0, |counts| counts.available.into());
        let mut topology = Self { sockets: Wire::read(r)?, cores: Wire::read(r)?, ..Self::default() };
        // In a pipe, padding can follow the last part.
        if cpus != 0 && r.rest().len() >= 8 {
            topology.core_and_socket_ids = read_items(r, cpus)?;
        }
        if cpus != 0 && r.rest().len() >= 8 {
            (topology.dies, topology.die_ids) = (Wire::read(r)?, read_items(r, cpus)?);
        }
        Ok(topology)
    }

    fn encode(&self, w: &mut Writer<'_>) {
        self.sockets.write(w);
        self.cores.write(w);
        write_items(&self.core_and_socket_ids, w);
        if !self.dies.is_empty() {
            self.dies.write(w);
            write_items(&self.die_ids, w);
        }
    }
}

/// One level of the scheduler's grouping of CPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SchedulerDomain {
    /// Its number, from the innermost.
    pub level: u32,
    /// Present from version 17 of `/proc/schedstat`.
    pub name: Option<String>,
    /// Its CPUs, as a hex mask.
    pub cpu_mask: String,
    /// The same, as a list.
    pub cpus: String,
}

/// What `/proc/schedstat` says of the scheduler's domains.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SchedulerDomains {
    /// That file's version.
    pub version: u32,
    /// The most domains that a CPU has.
    pub most_levels: u32,
    /// Each CPU, and the domains that it is in.
    pub cpus: Vec<(u32, Vec<SchedulerDomain>)>,
}

impl Wire for SchedulerDomains {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (version, most_levels, mut cpus) = (r.u32()?, r.u32()?, Vec::new());
        while r.rest().len() >= 8 {
            let (cpu, count) = (r.u32()?, r.u32()?);
            let domain = |_| {
                let (level, name) = (r.u32()?, (version >= 17).then(|| Wire::read(r)).transpose()?);
                Ok(SchedulerDomain { level, name, cpu_mask: Wire::read(r)?, cpus: Wire::read(r)? })
            };
            cpus.push((cpu, (0..count).map(domain).collect::<Result<_, _>>()?));
        }
        Ok(Self { version, most_levels, cpus })
    }

    fn write(&self, w: &mut Writer<'_>) {
        w.u32(self.version).u32(self.most_levels);
        for (cpu, domains) in &self.cpus {
            w.u32(*cpu).u32(domains.len() as u32);
            for domain in domains {
                write_items(domain.name.as_slice(), w.u32(domain.level));
                domain.cpu_mask.write(w);
                domain.cpus.write(w);
            }
        }
    }
}

/// A section that is kept as it is.
impl Payload for Vec<u8> {
    fn decode(r: &mut Reader<'_>, _: &Features) -> Result<Self, Malformed> {
        Ok(r.rest().to_vec())
    }

    fn encode(&self, w: &mut Writer<'_>) {
        w.bytes(self);
    }
}

/// The build ids of the files that samples fell in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BuildIds(pub Vec<BuildId>);

impl Wire for BuildIds {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let mut ids = Vec::new();
        while !r.rest().is_empty() {
            let entry = Record::parse(r.rest(), r.order())?;
            ids.push(BuildId::parse(&entry)?);
            r.bytes(entry.bytes.len() as u64)?;
        }
        Ok(Self(ids))
    }

    fn write(&self, w: &mut Writer<'_>) {
        let mut entries = Vec::new();
        for id in &self.0 {
            // No file can be opened by a path that is too long for an entry.
            let _ = id.write(w.order(), &mut entries);
        }
        w.bytes(&entries);
    }
}

/// Each event's attr, name and ids. Groups are in a section of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventDescriptions(pub Vec<Event>);

impl Wire for EventDescriptions {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (count, attr_size) = (r.u32()?, r.u32()?);
        let event = |_| {
            let attr = Attr::parse(r.bytes(attr_size.into())?, r.order())?;
            let (ids, name) = (r.u32()?, Wire::read(r)?);
            Ok(Event { attr, name, ids: read_items(r, ids.into())?, group: None })
        };
        (0..count).map(event).collect::<Result<_, _>>().map(Self)
    }

    fn write(&self, w: &mut Writer<'_>) {
        let (attr_size, order) = (common_attr_size(&self.0), w.order());
        w.u32(self.0.len() as u32).u32(attr_size as u32);
        for event in &self.0 {
            event.name.write(w.bytes(&event.attr.encode(attr_size, order)).u32(event.ids.len() as u32));
            write_items(&event.ids, w);
        }
    }
}

/// The smallest size that holds the attr of every event.
pub(crate) fn common_attr_size(events: &[Event]) -> usize {
    events.iter().map(|event| event.attr.smallest_size()).fold(Attr::default().smallest_size(), usize::max)
}

/// The offset in the file, and the size, of each AUXTRACE record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TraceIndex(pub Vec<(u64, u64)>);

impl Wire for TraceIndex {
    fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let count = r.u64()?;
        read_items(r, count).map(Self)
    }

    fn write(&self, w: &mut Writer<'_>) {
        write_items(&self.0, w.u64(self.0.len() as u64));
    }
}
