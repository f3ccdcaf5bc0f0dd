//! `ferf resctrl`: the machine's monitoring groups, listed or ranked. It changes nothing.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferf_host::{Host, Linux, cpu_list};
use ferf_resctrl::{Layout, Mount, REMOTE, Ranking};
use ferf_views::resctrl::groups::Listing;
use ferf_views::resctrl::ranking::{Printer, Ranked};

use crate::{measured, output};

pub const EXAMPLES: &str = "Examples:
  ferf resctrl list                             what can be monitored, and each group's counters
  ferf resctrl list --watch                     the groups by bandwidth, each second
  ferf stat -e resctrl/mbm_total_bytes/ make    the memory traffic of a command
  ferf record --resctrl make                    the same beside a profile, for `ferf report --resctrl`";

#[derive(clap::Args)]
pub struct Args {
    /// What to do
    #[arg(value_parser = ["list"], default_value = "list", value_name = "ACTION")]
    _action: String,
    /// Print JSON; with --watch, a line for each interval
    #[arg(short, long)]
    json: bool,
    /// Rank the groups by their own bandwidth, until interrupted
    #[arg(short, long)]
    watch: bool,
    /// Milliseconds between rankings
    #[arg(short = 'I', long, value_name = "MS", value_parser = measured::milliseconds)]
    #[arg(default_value = "1000", requires = "watch")]
    interval: Duration,
    /// Stop after this many rankings
    #[arg(long, visible_alias = "count", value_name = "N", requires = "watch")]
    interval_count: Option<u64>,
    /// Show only this many groups [default: all, or what fits the terminal]
    #[arg(long, value_name = "N", requires = "watch")]
    top: Option<usize>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let mount = Mount::find(&host)?;
    if args.watch { watch(&mount, args) } else { list(&mount, args) }.map(|()| ExitCode::SUCCESS)
}

fn list(mount: &Mount, args: &Args) -> anyhow::Result<()> {
    let names: Vec<_> =
        mount.events.iter().map(|event| &*event.name).filter(|name| *name != REMOTE).collect();
    let layout = &Layout::new(mount, &names)?;
    let with_cpus = |group: ferf_resctrl::Surveyed| {
        let cpus = cpu_list::format(&group.cpus);
        (group, cpus)
    };
    let groups = ferf_resctrl::survey(mount, layout)?.into_iter().map(with_cpus).collect();
    let cpus = mount.cpus_of_domains().iter().map(|cpus| cpu_list::format(cpus)).collect();
    let listing = Listing { mount, layout, cpus, groups };
    output::to_stdout(|out| if args.json { listing.write_json(out) } else { listing.write_text(out) })
}

fn watch(mount: &Mount, args: &Args) -> anyhow::Result<()> {
    let layout = Layout::new(mount, &[])?;
    let (printer, mut ranking) = (Printer::new(mount, &layout), Ranking::start(mount, &layout)?);
    let (redraws, start) = (!args.json && io::stdout().is_terminal(), Instant::now());
    let mut tick = start;
    for _ in 0..args.interval_count.unwrap_or(u64::MAX) {
        tick = (tick + args.interval).max(Instant::now() + args.interval / 2);
        thread::sleep(tick.saturating_duration_since(Instant::now()));
        let (length, mut rows) = ranking.read()?;
        let screen = redraws.then(|| rustix::termios::tcgetwinsize(io::stdout()).ok()).flatten();
        let room = screen.and_then(|size| usize::from(size.ws_row).checked_sub(3));
        rows.truncate(args.top.or(room).unwrap_or(usize::MAX));
        let ranked = Ranked { end: start.elapsed(), length, rows: &rows };
        output::to_stdout(|out| {
            out.write_all(if redraws { output::CLEAR_TERMINAL.as_bytes() } else { b"" })?;
            if args.json { printer.write_json(out, &ranked) } else { printer.write_text(out, &ranked) }
        })?;
    }
    Ok(())
}

/// The events that `list` names, if the machine has them.
pub fn listed(host: &Arc<dyn Host>) -> Vec<ferf_tables::Listed> {
    let listed = |event: ferf_resctrl::Event| {
        let brief = match &*event.name {
            ferf_resctrl::OCCUPANCY => "Bytes that the target holds in each last-level cache",
            ferf_resctrl::TOTAL => "Bytes moved between the last-level caches and memory",
            ferf_resctrl::LOCAL => "Bytes moved between the last-level caches and their own nodes' memory",
            REMOTE => "Bytes moved to and from other nodes' memory: the total less the local",
            _ => "Read from the resctrl file of this name",
        };
        let (name, pmu, topic, brief) = (event.name, "resctrl".into(), "resctrl".into(), brief.into());
        let event = ferf_tables::Event { name, pmu, topic, brief, ..Default::default() };
        ferf_tables::Listed { event, alias: None, origin: ferf_tables::Origin::Sysfs }
    };
    Mount::find(host).into_iter().flat_map(|mount| mount.events).map(listed).collect()
}
