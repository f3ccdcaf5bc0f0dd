//! The flags of `record`, and what they ask of events and of a session.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use ferf_abi::{AttrFlags, BranchSampleType, SampleType};
use ferf_capture::Target;
use ferf_events::{CallGraph, Plan, Rate, Sampling};
use ferf_host::{Host, machine};
use ferf_unwind::{Arch, Registers};

use super::users;
use super::values::{self, CallGraphMode, Frequency, RingSizes};
use crate::measured::{self, TargetArgs};

/// Stack copies are cheap when they are unwound at once, and dear when they are stored.
const UNWOUND_STACK_BYTES: u32 = 48 << 10;
const KEPT_STACK_BYTES: u32 = 8 << 10;

#[derive(clap::Args, Clone, Debug)]
#[group(id = "record")]
pub struct Args {
    /// The command to run; with another target, it only sets how long to record
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,

    #[command(flatten)]
    target: TargetArgs,
    /// Measure the running processes of this user, by name or number, and what they start
    #[arg(short, long, value_name = "USER", value_parser = users::id, help_heading = "Target")]
    #[arg(conflicts_with_all = ["pid", "tid", "all_cpus", "cpu", "cgroup"])]
    uid: Option<u32>,
    /// Use a ring for each thread, not each CPU; implies --no-inherit
    #[arg(long, conflicts_with_all = ["all_cpus", "cpu", "cgroup"], help_heading = "Target")]
    pub per_thread: bool,

    #[command(flatten)]
    pub filters: super::filters::Filters,
    /// Events to sample: NAME, SYSTEM:TRACEPOINT, mem:ADDRESS, rCODE, pmu/terms/ or {A,B}, each with :MODIFIERS [default: cycles]
    #[arg(short, long, help_heading = "Sampling")]
    pub event: Vec<String>,
    /// Samples a second, or "max" [default: 4000]
    #[arg(short = 'F', long, value_parser = values::frequency, help_heading = "Sampling")]
    freq: Option<Frequency>,
    /// Fail if the kernel allows fewer samples a second, in place of taking as many as it allows
    #[arg(long, help_heading = "Sampling")]
    strict_freq: bool,
    /// Take a sample once in this many events
    #[arg(short, long, conflicts_with = "freq", help_heading = "Sampling")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..1 << 63))]
    count: Option<u64>,
    /// Wait this many milliseconds before sampling; -1 waits for --control
    #[arg(short = 'D', long, value_name = "MS", allow_negative_numbers = true, help_heading = "Sampling")]
    #[arg(value_parser = measured::delay)]
    delay: Option<Duration>,
    #[command(flatten)]
    pub control: crate::control::ControlArgs,
    /// Sample only user code
    #[arg(long, conflicts_with = "all_kernel", help_heading = "Sampling")]
    all_user: bool,
    /// Sample only the kernel
    #[arg(long, help_heading = "Sampling")]
    all_kernel: bool,

    /// Record call stacks, with or without frame pointers
    #[arg(short = 'g', help_heading = "Contents")]
    pub wants_stacks: bool,
    /// Record call stacks by this method: dwarf[,BYTES], fp[,DEPTH] or lbr
    #[arg(long, value_name = "METHOD", value_parser = values::call_graph, help_heading = "Contents")]
    call_graph: Option<CallGraphMode>,
    /// Store copies of the stack, as perf does, in place of unwinding them now
    #[arg(long, help_heading = "Contents")]
    pub keep_stacks: bool,
    /// Record data addresses, and the mappings of data
    #[arg(short, long, help_heading = "Contents")]
    data: bool,
    /// Record the mappings of data
    #[arg(long, help_heading = "Contents")]
    data_mmap: bool,
    /// Record where each sample's data came from
    #[arg(long, help_heading = "Contents")]
    sample_mem_info: bool,
    /// Record physical data addresses
    #[arg(long, help_heading = "Contents")]
    phys_data: bool,
    /// Record the size of the page that holds the data
    #[arg(long, help_heading = "Contents")]
    data_page_size: bool,
    /// Record the size of the page that holds the code
    #[arg(long, help_heading = "Contents")]
    code_page_size: bool,
    /// Record each sample's event at a fixed place in it
    #[arg(long, help_heading = "Contents")]
    sample_identifier: bool,
    /// Record taken branches of any kind
    #[arg(short, long, conflicts_with = "branch_filter", help_heading = "Contents")]
    branch_any: bool,
    /// Record these branches, such as any_call,u
    #[arg(short = 'j', long, value_name = "FILTER", help_heading = "Contents")]
    #[arg(value_parser = ferf_events::parse_branch_filter)]
    branch_filter: Option<BranchSampleType>,
    /// Record each sample's raw data and CPU, as a tracepoint's always are
    #[arg(short = 'R', long, help_heading = "Contents")]
    raw_samples: bool,
    /// Record each sample's CPU
    #[arg(long, help_heading = "Contents")]
    sample_cpu: bool,
    /// Record context switches
    #[arg(long, help_heading = "Contents")]
    pub switch_events: bool,
    /// Record each sample's period, even with -c
    #[arg(short = 'P', long, help_heading = "Contents")]
    period: bool,
    /// Record each sample's weight
    #[arg(short = 'W', long, help_heading = "Contents")]
    weight: bool,
    /// Record each sample's time (always done)
    #[arg(short = 'T', long = "timestamp", help_heading = "Contents")]
    _timestamp: bool,
    /// Take times from this clock: monotonic, monotonic_raw, realtime, boottime or tai
    #[arg(short = 'k', long, value_name = "CLOCK", value_parser = values::clock, help_heading = "Contents")]
    pub clockid: Option<i32>,
    #[command(flatten)]
    pub registers: super::registers::RegisterArgs,
    /// Record no build ids
    #[arg(short = 'B', long, help_heading = "Contents")]
    pub no_buildid: bool,
    /// Record build ids in the mappings (always done)
    #[arg(long = "buildid-mmap", conflicts_with = "no_buildid", help_heading = "Contents")]
    _buildid_mmap: bool,
    /// Copy every mapped binary to the build-id cache, even those with no samples
    #[arg(long, conflicts_with = "no_buildid", help_heading = "Contents")]
    pub buildid_all: bool,
    /// Allow this long for reading a process's mappings (they are always read whole)
    #[arg(long = "proc-map-timeout", value_name = "MS", help_heading = "Contents")]
    _proc_map_timeout: Option<u32>,
    /// Record neither the code of BPF programs, nor the names of those that the target did not load
    #[arg(long, help_heading = "Contents")]
    no_bpf_event: bool,

    #[command(flatten)]
    pub wall: super::wall::WallArgs,
    #[command(flatten)]
    pub resctrl: super::resctrl::ResctrlArgs,
    #[command(flatten)]
    trace: super::trace::TraceArgs,

    /// Write here; "-" is standard output [default: perf.data]
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    pub output: Option<PathBuf>,
    /// Compress with zstd, at a level from 1 to 22
    #[arg(short = 'z', long, value_name = "LEVEL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "1", value_parser = clap::value_parser!(i32).range(0..=i64::from(values::HIGHEST_LEVEL)))]
    #[arg(help_heading = "Output")]
    compression_level: Option<i32>,
    /// Write a directory, with a file and a thread for each CPU
    #[arg(long, value_name = "cpu", num_args = 0..=1, require_equals = true, default_missing_value = "cpu")]
    #[arg(value_parser = ["cpu"], hide_possible_values = true, help_heading = "Output")]
    pub threads: Option<String>,
    #[command(flatten)]
    pub retention: super::retention::Retention,
    /// The size of each ring: pages, or a size such as 16M; after a comma, that of each ring of trace
    #[arg(short, long, value_name = "SIZE", value_parser = values::ring_sizes, help_heading = "Output")]
    mmap_pages: Option<RingSizes>,
    /// Write while the rings are being read (always done)
    #[arg(long = "aio", value_name = "N", num_args = 0..=1, require_equals = true, help_heading = "Output")]
    _aio: Option<Option<u32>>,
    /// Copy no binaries to the build-id cache
    #[arg(short = 'N', long = "no-buildid-cache", help_heading = "Output")]
    pub no_buildid_cache: bool,
    /// Print the attr of each event that was opened
    #[arg(short, long, conflicts_with = "quiet", help_heading = "Output")]
    pub verbose: bool,
    /// Print nothing but errors
    #[arg(short, long, help_heading = "Output")]
    pub quiet: bool,

    /// Set by `trace record`.
    #[arg(skip)]
    pub calls: Option<crate::commands::trace::calls::Calls>,
}

impl Args {
    /// What to watch, unless it is the command.
    pub fn other_target(&self) -> Option<Target> {
        self.target.other(self.command.is_empty() && self.uid.is_none())
    }

    /// The same, with the processes that the user of -u has at this moment.
    pub fn present_target(&self, host: &dyn Host) -> anyhow::Result<Option<Target>> {
        let Some(user) = self.uid else { return Ok(self.other_target()) };
        let pids = users::processes(host, user);
        anyhow::ensure!(!pids.is_empty(), "user {user} has no running process; record once there is one");
        Ok(Some(Target::Processes(pids)))
    }

    /// Refuses flags that cannot all be honoured, given how many events were named.
    pub fn check(&self, events: usize) -> anyhow::Result<()> {
        self.wall.refuse(&[
            ("--keep-stacks", self.keep_stacks),
            ("--control", self.control.is_wanted()),
            ("-I or --user-regs", self.registers.is_wanted()),
            ("-C", self.target.cpu.is_some()),
            ("-G", !self.target.cgroup.is_empty()),
        ])?;
        let is_lbr = matches!(self.call_graph, Some(CallGraphMode::Lbr));
        let copies_stacks = matches!(self.call_graph, None | Some(CallGraphMode::Dwarf(_)));
        self.control.check_delay(self.delay.unwrap_or_default())?;
        anyhow::ensure!(copies_stacks || !self.keep_stacks, "--keep-stacks needs -g or --call-graph dwarf");
        anyhow::ensure!(
            !is_lbr || self.branches().is_empty(),
            "--call-graph lbr takes the branch record for itself; leave out -b and -j"
        );
        anyhow::ensure!(!self.per_thread || !self.watches_cpus(), "--per-thread needs a command, -p or -t");
        self.target.check(events)
    }

    /// Refuses flags that need a trace, or cannot go with one.
    pub fn check_trace(&self, plan: &Plan) -> anyhow::Result<()> {
        let is_alone = plan.events().count() == 1;
        let adds_fields =
            !self.memory_fields().is_empty() || self.period || self.weight || !self.branches().is_empty();
        self.trace.check(
            plan.tracer().is_some(),
            self.mmap_pages.unwrap_or_default().trace,
            &[
                ("-z, as perf would not find a trace in compressed records", self.compression().is_some()),
                ("--threads", self.threads.is_some()),
                ("--overwrite; -S keeps only the end of a trace", self.retention.overwrite),
                ("--switch-output", self.retention.switch_output.is_some()),
                ("--wall", self.wall.is_on()),
                ("--resctrl, as a trace has its own clock", self.resctrl.is_on()),
                ("-k, as a trace has its own clock", self.clockid.is_some()),
                (
                    "-g or --call-graph and no event to sample; a trace has its calls",
                    is_alone && self.stack_method()?.is_some(),
                ),
                (
                    "-F or -c and no event to sample",
                    is_alone && (self.freq.is_some() || self.count.is_some()),
                ),
                ("-d, -b, -j, -P or -W and no event to sample", is_alone && adds_fields),
                (
                    "stacks that are unwound at once; add --keep-stacks, or use --call-graph fp",
                    self.clock().is_some(),
                ),
            ],
        )
    }

    /// Makes the target every CPU, unless some were chosen. False if tasks were.
    pub fn watch_all_cpus(&mut self) -> bool {
        self.target.all_cpus |= self.other_target().is_none();
        self.watches_cpus()
    }

    pub fn watches_cpus(&self) -> bool {
        matches!(self.other_target(), Some(Target::Cpus { .. }))
    }

    fn memory_fields(&self) -> SampleType {
        only_if(self.data, SampleType::ADDR | SampleType::DATA_SRC)
            | only_if(self.sample_mem_info, SampleType::DATA_SRC)
            | only_if(self.phys_data, SampleType::PHYS_ADDR)
            | only_if(self.data_page_size, SampleType::DATA_PAGE_SIZE)
            | only_if(self.code_page_size, SampleType::CODE_PAGE_SIZE)
    }

    fn branches(&self) -> BranchSampleType {
        self.branch_filter.unwrap_or(only_if(self.branch_any, BranchSampleType::ANY))
    }

    pub fn compression(&self) -> Option<i32> {
        self.compression_level.filter(|&level| level != 0)
    }

    pub fn sampling(&self, host: &dyn Host) -> anyhow::Result<Sampling> {
        let watches_cpus = self.watches_cpus();
        let rate = match (self.count, self.freq) {
            (Some(count), _) => Rate::Period(count),
            (_, Some(Frequency::Hertz(hertz))) => Rate::Frequency(hertz),
            (_, Some(Frequency::Highest)) => Rate::Frequency(highest_rate(host)?),
            _ => Rate::default(),
        };
        if let (true, Rate::Frequency(hertz)) = (self.strict_freq, rate) {
            let highest = highest_rate(host)?;
            anyhow::ensure!(
                hertz <= highest,
                "kernel.perf_event_max_sample_rate allows {highest} Hz, not {hertz}; raise it, or lower -F"
            );
        }
        Ok(Sampling {
            rate,
            is_rate_chosen: self.count.is_some() || self.freq.is_some(),
            call_graph: self.stack_method()?,
            fields: self.memory_fields()
                | only_if(self.sample_identifier, SampleType::IDENTIFIER)
                | only_if(self.sample_cpu || self.resctrl.is_on() || watches_cpus, SampleType::CPU)
                | only_if(self.raw_samples, SampleType::RAW | SampleType::CPU)
                | only_if(self.period, SampleType::PERIOD)
                | only_if(self.weight, SampleType::WEIGHT_STRUCT),
            branches: self.branches(),
            excluded: only_if(self.all_user, AttrFlags::EXCLUDE_KERNEL)
                | only_if(self.all_kernel, AttrFlags::EXCLUDE_USER),
            clock: self.clock(),
            // To unwind, older perfs look for a file's first mapping, which is not executable.
            sideband: only_if(self.keep_stacks || self.data_mmap, AttrFlags::MMAP_DATA)
                | only_if(self.switch_events, AttrFlags::CONTEXT_SWITCH)
                | only_if(!self.no_buildid, AttrFlags::BUILD_ID),
            has_separate_sideband: watches_cpus
                || self.control.is_wanted()
                || self.delay.is_some_and(|delay| !delay.is_zero()),
        })
    }

    /// The samples' clock. Observations of live stacks are placed among the samples by it.
    pub fn clock(&self) -> Option<i32> {
        let unwinds =
            !self.keep_stacks && matches!(self.stack_method(), Ok(Some(CallGraph::StackCopy { .. })));
        let resctrl_clock = self.resctrl.is_on().then_some(super::wall::CLOCK_MONOTONIC);
        self.wall.clock(self.clockid).or(resctrl_clock).or(unwinds.then_some(super::wall::CLOCK_MONOTONIC))
    }

    fn stack_method(&self) -> anyhow::Result<Option<CallGraph>> {
        let implied = (self.wants_stacks || self.keep_stacks || self.wall.is_on())
            .then_some(CallGraphMode::Dwarf(None));
        self.call_graph.or(implied).map_or(Ok(None), |mode| call_graph(mode, self.keep_stacks))
    }

    pub fn session_options(&self, host: &dyn Host) -> anyhow::Result<ferf_capture::Options> {
        let RingSizes { data, trace } = self.mmap_pages.unwrap_or_default();
        Ok(ferf_capture::Options {
            inherits: !self.target.no_inherit && self.target.tid.is_empty(),
            is_per_thread: self.per_thread,
            ring_bytes: data.map(|size| size.bytes(host.page_size())),
            tracing: self.trace.options(trace.map(|size| size.bytes(host.page_size())))?,
            queue_bytes: None,
            system_calls: self.calls.as_ref().map(|calls| calls.session.clone()),
            hides_own_samples: self.calls.is_some(),
            follows_bpf: !self.no_bpf_event,
            waiting: self.wall.session_option(self.clockid, arch()),
            cuts: self.retention.cuts(),
            elf_machine: elf_machine(),
            delay: self.delay.unwrap_or_default(),
            build_ids: (!self.no_buildid).then_some(super::build_ids::read),
        })
    }
}

fn highest_rate(host: &dyn Host) -> anyhow::Result<u64> {
    let highest = machine::setting(host, "perf_event_max_sample_rate");
    Ok(highest.context("cannot read kernel.perf_event_max_sample_rate")? as u64)
}

/// What a `--call-graph` asks of the kernel. `keeps_stacks` is whether copies will be stored.
pub fn call_graph(mode: CallGraphMode, keeps_stacks: bool) -> anyhow::Result<Option<CallGraph>> {
    Ok(match mode {
        CallGraphMode::None => None,
        CallGraphMode::FramePointers(depth) => Some(CallGraph::FramePointers { depth }),
        CallGraphMode::Lbr => Some(CallGraph::LastBranches),
        CallGraphMode::Dwarf(bytes) => {
            let arch = arch().context("cannot unwind stacks on this architecture; use --call-graph fp")?;
            let usual = if keeps_stacks { KEPT_STACK_BYTES } else { UNWOUND_STACK_BYTES };
            Some(CallGraph::StackCopy { registers: arch.sample_mask(), bytes: bytes.unwrap_or(usual) })
        }
    })
}

/// The kernel's architecture, which decides how registers are numbered.
pub fn arch() -> Option<Arch> {
    let [_, _, name] = machine::uname();
    Arch::from_uname(&name)
}

pub fn elf_machine() -> Option<u16> {
    let arch = arch()?;
    (0..=u16::MAX).find(|&number| Arch::from_elf_machine(number) == Some(arch))
}

pub fn stack_pointer() -> ferf_capture::StackPointer {
    let arch = arch();
    Box::new(move |sample| {
        let sampled = &sample.user_registers;
        Registers::from_sample(arch?, sampled.abi, sampled.mask, sampled.values.iter()).map(|it| it.sp())
    })
}

fn only_if<T: Default>(is_wanted: bool, flags: T) -> T {
    if is_wanted { flags } else { T::default() }
}
