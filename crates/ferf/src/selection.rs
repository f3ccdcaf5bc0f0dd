//! The flags that every command which names samples shares: where symbols are, and which samples count.

use std::fs;
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use ferf_abi::{Source, WALL_CLOCK};
use ferf_analysis::{Filter, Options};
use ferf_binaries::SearchOptions;

use crate::time_ranges;

#[derive(clap::Args)]
#[command(next_help_heading = "Names")]
pub struct NamingArgs {
    /// Look for binaries under this folder, as if it were the recorded machine's root
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// Name kernel addresses from this copy of /proc/kallsyms
    #[arg(long, value_name = "FILE")]
    kallsyms: Option<PathBuf>,
    /// Name kernel addresses from this kernel image
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// Show names as the linker has them
    #[arg(long, overrides_with = "demangle")]
    no_demangle: bool,
    #[arg(long, hide = true)]
    demangle: bool,
    /// Leave inlined functions out of stacks
    #[arg(long, overrides_with = "inline")]
    no_inline: bool,
    #[arg(long, hide = true)]
    inline: bool,
    /// Keep only this many of each stack's innermost frames
    #[arg(long, value_name = "N")]
    max_stack: Option<usize>,
    /// The number of worker threads, which does not change the output [default: one for each CPU]
    #[arg(long, value_name = "N", env = "FERF_THREADS")]
    num_threads: Option<NonZero<u8>>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// Only threads with these names
    #[arg(short, long, value_name = "NAME,...")]
    comms: Vec<String>,
    /// Only these processes
    #[arg(long, value_delimiter = ',', value_name = "PID,...")]
    pid: Vec<i32>,
    /// Only these threads
    #[arg(long, value_delimiter = ',', value_name = "TID,...")]
    tid: Vec<i32>,
    /// Only these binaries, by path or file name
    #[arg(short, long, value_name = "NAME,...")]
    dsos: Vec<String>,
    /// Only these functions
    #[arg(short = 'S', long, value_name = "NAME,...")]
    symbols: Vec<String>,
    /// Only these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_parser = crate::measured::cpus, value_name = "CPU,...")]
    cpu: Vec<crate::measured::Cpus>,
    /// Only these times: START,STOP in seconds, 10%/2 for the second tenth, or 0%-10%
    #[arg(long, value_name = "RANGES")]
    pub time: Option<String>,
    /// Leave out threads that only waited (needs a recording made with --wall)
    #[arg(long)]
    hide_parked: bool,
}

impl NamingArgs {
    pub fn inlines(&self) -> bool {
        !self.no_inline
    }

    /// Options that let every sample through.
    pub fn options(&self) -> anyhow::Result<Options> {
        for (flag, path) in
            [("--symfs", &self.symfs), ("--kallsyms", &self.kallsyms), ("--vmlinux", &self.vmlinux)]
        {
            if let Some(path) = path {
                let is_folder = fs::metadata(path)
                    .with_context(|| format!("cannot use {flag} {}", path.display()))?
                    .is_dir();
                ensure!(
                    is_folder == (flag == "--symfs"),
                    "{flag} takes a {}, unlike {}",
                    if is_folder { "file" } else { "folder" },
                    path.display()
                );
            }
        }
        let search = SearchOptions {
            symfs: self.symfs.clone(),
            kallsyms: self.kallsyms.clone(),
            vmlinux: self.vmlinux.clone(),
            demangle: !self.no_demangle,
            ..SearchOptions::default()
        };
        Ok(Options {
            search,
            threads: self.num_threads.map(NonZero::from),
            max_stack: self.max_stack,
            ..Options::default()
        })
    }
}

impl FilterArgs {
    pub fn filter(&self, source: &dyn Source) -> anyhow::Result<Filter> {
        let description = source.description();
        let lacks_cpu = |event: &ferf_abi::Event| {
            !event.attr.is_dummy() && !event.attr.sample_type.contains(ferf_abi::SampleType::CPU)
        };
        if !self.cpu.is_empty() && description.events.iter().any(lacks_cpu) {
            bail!("the samples do not say which CPU they ran on; record with --sample-cpu to use -C");
        }
        let times = self.time.as_deref().map(|text| time_ranges::parse(text, source));
        Ok(Filter {
            comms: names(&self.comms)?,
            pids: self.pid.clone(),
            tids: self.tid.clone(),
            hidden_tids: if self.hide_parked { parked_threads(source)? } else { Vec::new() },
            cpus: self.cpu.iter().flat_map(|list| &list.0).copied().collect(),
            times: times.transpose()?.unwrap_or_default(),
            dsos: names(&self.dsos)?,
            symbols: names(&self.symbols)?,
        })
    }
}

/// The threads that `--hide-parked` hides. Only the end of a recording tells, so it is read twice.
pub fn parked_threads(source: &dyn Source) -> anyhow::Result<Vec<i32>> {
    let is_wall = source.description().events.iter().any(|event| event.name == WALL_CLOCK);
    ensure!(is_wall, "--hide-parked needs a recording made with `ferf record --wall`");
    let mut again =
        source.reopen().context("--hide-parked cannot read a pipe; save the recording to a file")?;
    Ok(ferf_analysis::parked_threads(&mut *again))
}

/// Splits lists of names, and reads those given as `file://PATH`, which has one on each line.
fn names(lists: &[String]) -> anyhow::Result<Vec<String>> {
    let mut names = Vec::new();
    for name in lists.iter().flat_map(|list| split_outside_brackets(list)) {
        match name.strip_prefix("file://") {
            Some(path) => {
                let text = fs::read_to_string(path)
                    .with_context(|| format!("cannot read the list of names {path}"))?;
                let lines = text
                    .trim_start_matches('\u{feff}')
                    .lines()
                    .map(str::trim)
                    .filter(|line| !line.is_empty());
                let before = names.len();
                names.extend(lines.map(str::to_owned));
                ensure!(names.len() > before, "{path} lists no names; put one on each line");
            }
            None => names.push(name.to_owned()),
        }
    }
    Ok(names)
}

/// Commas inside brackets belong to a name, as in `swap<int, int>(int&, int&)`.
fn split_outside_brackets(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0_u32;
    let is_separator = move |character: char| {
        match character {
            '<' | '(' | '[' => depth += 1,
            '>' | ')' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        character == ',' && depth == 0
    };
    list.split(is_separator).map(str::trim).filter(|name| !name.is_empty())
}
