//! Feature sections: what a recording says about its machine, its events and how it was made.
//!
//! Strings are made [`ferf_abi::printable`] as they are read.

mod sections;
mod wire;

use std::fmt;

use ferf_abi::{ByteOrder, Malformed, Reader, Writer};
pub use sections::*;
use wire::Wire;

/// The number of a feature section.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Feature(pub u32);

/// The contents of a whole section.
trait Payload: Sized {
    fn decode(r: &mut Reader<'_>, earlier: &Features) -> Result<Self, Malformed>;
    fn encode(&self, w: &mut Writer<'_>);
}

impl<T: Wire> Payload for T {
    fn decode(r: &mut Reader<'_>, _: &Features) -> Result<Self, Malformed> {
        T::read(r)
    }

    fn encode(&self, w: &mut Writer<'_>) {
        self.write(w);
    }
}

macro_rules! features {
    ($($(#[$doc:meta])* $number:literal $name:ident $field:ident: $type:ty,)*) => {
        #[allow(missing_docs, reason = "the names are those of perf's HEADER_*")]
        impl Feature {
            $(pub const $name: Self = Self($number);)*

            /// Every feature that we know, in order.
            pub const KNOWN: &[Self] = &[$(Self::$name),*];

            /// What perf calls it, if we know it.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }

        /// The feature sections of one recording.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct Features {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        impl Features {
            /// Reads one section into its field. One that we do not know is ignored.
            pub(crate) fn decode(&mut self, feature: Feature, mut section: Reader<'_>) -> Result<(), Malformed> {
                match feature {
                    $(Feature::$name => self.$field = Some(Payload::decode(&mut section, self)?),)*
                    _ => {}
                }
                Ok(())
            }

            /// Every section that is present, in order.
            pub(crate) fn encode(&self, order: ByteOrder) -> Vec<(Feature, Vec<u8>)> {
                let mut sections = Vec::new();
                $(if let Some(value) = &self.$field {
                    let mut bytes = Vec::new();
                    value.encode(&mut Writer::new(&mut bytes, order));
                    sections.push((Feature::$name, bytes));
                })*
                sections
            }
        }
    };
}

features! {
    /// The formats of the tracepoints, as `ferf_kernel_types::TracingData` reads them.
    1 TRACING_DATA tracing_data: Vec<u8>,
    /// The build ids of sampled files.
    2 BUILD_ID build_ids: BuildIds,
    /// `uname -n`.
    3 HOSTNAME hostname: String,
    /// `uname -r`.
    4 OSRELEASE os_release: String,
    /// The recorder's version.
    5 VERSION version: String,
    /// `uname -m`.
    6 ARCH arch: String,
    /// The number of CPUs.
    7 NRCPUS cpu_counts: CpuCounts,
    /// The CPU's model name.
    8 CPUDESC cpu_description: String,
    /// The CPU's vendor, family, model and stepping, or the architecture's equivalent.
    9 CPUID cpu_id: String,
    /// Physical memory.
    10 TOTAL_MEM total_memory_kb: u64,
    /// The recorder's path and arguments.
    11 CMDLINE command_line: Vec<String>,
    /// The events. A writer fills this in.
    12 EVENT_DESC events: EventDescriptions,
    /// Sockets, dies and cores.
    13 CPU_TOPOLOGY cpu_topology: CpuTopology,
    /// NUMA nodes.
    14 NUMA_TOPOLOGY numa_nodes: Vec<NumaNode>,
    /// Present if samples hold branch stacks. A writer fills this in.
    15 BRANCH_STACK branch_stack: (),
    /// The machine's PMUs.
    16 PMU_MAPPINGS pmu_mappings: Vec<PmuMapping>,
    /// The event groups. A writer fills this in.
    17 GROUP_DESC groups: Vec<GroupDescription>,
    /// Where the AUXTRACE records are. A writer adds to it.
    18 AUXTRACE auxtrace_index: TraceIndex,
    /// Present if `perf stat record` made the file.
    19 STAT stat: (),
    /// CPU caches.
    20 CACHE caches: Caches,
    /// The times of the first and the last sample.
    21 SAMPLE_TIME sample_times: (u64, u64),
    /// Memory blocks.
    22 MEM_TOPOLOGY memory_topology: MemoryTopology,
    /// The resolution of the clock that `-k` chose.
    23 CLOCKID clock_resolution_ns: u64,
    /// The version of the directory form. A writer fills this in.
    24 DIR_FORMAT directory_version: u64,
    /// The loaded BPF programs, as [`crate::Header::bpf`] reads them.
    25 BPF_PROG_INFO bpf_programs: Vec<u8>,
    /// Their type information.
    26 BPF_BTF bpf_types: Vec<u8>,
    /// How records are compressed. A writer fills this in.
    27 COMPRESSED compression: Compression,
    /// The names and values in the `caps` folder of the PMU called `cpu`.
    28 CPU_PMU_CAPS cpu_capabilities: Vec<(String, String)>,
    /// What turns sample times into dates.
    29 CLOCK_DATA clock_data: ClockData,
    /// The core PMUs of a hybrid machine.
    30 HYBRID_TOPOLOGY hybrid_nodes: Vec<HybridNode>,
    /// The capabilities of the other PMUs.
    31 PMU_CAPS pmu_capabilities: Vec<PmuCapabilities>,
    /// The scheduler's domains.
    32 CPU_DOMAIN_INFO scheduler_domains: SchedulerDomains,
    /// The architecture.
    33 E_MACHINE elf_machine: ElfMachine,
    /// Bytes in a cache line.
    34 CLN_SIZE cache_line_size: u32,
}

impl Features {
    /// Fills the two sections of BPF programs.
    pub fn set_bpf(&mut self, catalog: &ferf_abi::bpf::Catalog, order: ByteOrder) {
        [self.bpf_programs, self.bpf_types] = catalog.to_sections(order);
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => self.0.fmt(f),
        }
    }
}
