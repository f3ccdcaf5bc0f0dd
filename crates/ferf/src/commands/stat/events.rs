//! Chooses the events to count.

use std::time::Duration;

use clap::ArgAction;
use ferf_abi::AttrFlags;
use ferf_counts::{Count, Row};
use ferf_events::CountingPlan;
use ferf_host::Host;
use ferf_views::stat::Line;

/// The events after the clock, and those that each -d adds.
const USUAL: [&str; 4] = [
    "branch-misses,branches,cycles,instructions",
    "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses",
    "L1-icache-loads,L1-icache-load-misses,dTLB-loads,dTLB-load-misses,iTLB-loads,iTLB-load-misses",
    "L1-dcache-prefetches,L1-dcache-prefetch-misses",
];

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Events")]
pub struct EventArgs {
    /// Events to count: NAME, rCODE, pmu/terms/ or {A,B}, each with :MODIFIERS
    #[arg(short, long)]
    event: Vec<String>,
    /// Add cache events; repeat for more
    #[arg(short, long, action = ArgAction::Count)]
    detailed: u8,
    /// Count nothing, and only time the command
    #[arg(short, long, conflicts_with_all = ["event", "detailed"])]
    null: bool,
    /// Count only user code
    #[arg(long, conflicts_with = "all_kernel")]
    all_user: bool,
    /// Count only the kernel
    #[arg(long)]
    all_kernel: bool,
}

/// The events, and what is shown of them.
#[derive(Default)]
pub struct Selection {
    pub plan: CountingPlan,
    /// How many were asked for, in each control group.
    pub size: usize,
    /// Those from this origin on were not named, and are left out if the machine lacks them.
    named: usize,
}

impl Selection {
    pub fn new(
        host: &dyn Host,
        args: &EventArgs,
        watches_cpus: bool,
        cgroups: usize,
    ) -> anyhow::Result<Self> {
        let parse =
            |texts: &[&str]| texts.iter().map(|text| ferf_events::parse(text)).collect::<Result<Vec<_>, _>>();
        let mut specs = parse(&args.event.iter().map(String::as_str).collect::<Vec<_>>())?.concat();
        let named = specs.iter().map(|spec| spec.size()).sum();
        if named == 0 && !args.null {
            let clock = if watches_cpus { "cpu-clock" } else { "task-clock" };
            specs.extend(parse(&["context-switches,cpu-migrations,page-faults", clock, USUAL[0]])?.concat());
        }
        specs.extend(parse(&USUAL[1..=usize::from(args.detailed).min(3)])?.concat());
        let size = specs.iter().map(|spec| spec.size()).sum();
        let mut plan = CountingPlan::resolve(host, &vec![specs; cgroups.max(1)].concat())?;
        plan.exclude(if args.all_user {
            AttrFlags::EXCLUDE_KERNEL
        } else if args.all_kernel {
            AttrFlags::EXCLUDE_USER
        } else {
            AttrFlags::empty()
        });
        Ok(Self { plan, size, named })
    }

    /// Whether the user named the event.
    pub fn is_named(&self, origin: usize) -> bool {
        self.size == 0 || origin % self.size < self.named
    }

    pub fn lines(&self, rows: Vec<Row>, _elapsed: Duration) -> Vec<Line> {
        let rows =
            rows.into_iter().filter(|row| row.count != Count::NotSupported || self.is_named(row.origin));
        rows.map(|row| Line { row, comments: Vec::new() }).collect()
    }
}
