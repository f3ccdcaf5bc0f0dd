//! The flags of `stat` and `stat report` that say how counts are summed, and where they go.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use ferf_counts::{Layout, Scope};
use ferf_views::stat::{Form, Marks, Period, Printer};

#[derive(clap::Args, Debug)]
#[command(group = clap::ArgGroup::new("scope"), next_help_heading = "Rows")]
pub struct DisplayArgs {
    /// A row for each CPU and PMU
    #[arg(short = 'A', long, group = "scope")]
    no_aggr: bool,
    /// A row for each PMU, and with -a or -C for each CPU
    #[arg(long, conflicts_with_all = ["per_thread", "per_core", "per_cache", "per_cluster"])]
    #[arg(conflicts_with_all = ["per_die", "per_socket", "per_node"])]
    pub no_merge: bool,
    /// A row for each thread
    #[arg(long, group = "scope")]
    per_thread: bool,
    /// A row for each core
    #[arg(long, group = "scope")]
    per_core: bool,
    /// A row for each cache of a level such as L2 [default: the last level]
    #[arg(long, group = "scope", value_name = "LEVEL", num_args = 0..=1, require_equals = true)]
    #[arg(value_parser = cache_level)]
    pub per_cache: Option<Option<u32>>,
    /// A row for each cluster of cores
    #[arg(long, group = "scope")]
    per_cluster: bool,
    /// A row for each die
    #[arg(long, group = "scope")]
    per_die: bool,
    /// A row for each socket
    #[arg(long, group = "scope")]
    per_socket: bool,
    /// A row for each NUMA node
    #[arg(long, group = "scope")]
    per_node: bool,
    /// With -A, show the sum of an event that has the percore term on each CPU of the core
    #[arg(long)]
    percore_show_thread: bool,
    /// Sum each event over the kinds of core
    #[arg(long)]
    hybrid_merge: bool,
    /// Do not scale up the counts of events that took turns on a counter
    #[arg(long, overrides_with = "_scale")]
    no_scale: bool,
    #[arg(long = "scale", hide = true)]
    _scale: bool,
    /// Leave out counts of zero
    #[arg(long)]
    pub hide_zero_events: bool,
    /// Print metrics, and no counts
    #[arg(long)]
    pub metric_only: bool,
    /// After the intervals, print their sum
    #[arg(long)]
    pub summary: bool,

    /// Print fields with this between them
    #[arg(short = 'x', long, value_name = "SEPARATOR", allow_hyphen_values = true, help_heading = "Output")]
    field_separator: Option<String>,
    /// Print a JSON object on each line
    #[arg(short, long, conflicts_with = "field_separator", help_heading = "Output")]
    json_output: bool,
    /// Write here, not to standard error; for `stat record`, the recording [default: perf.data]
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    pub output: Option<PathBuf>,
    /// Add to the file of -o
    #[arg(long, help_heading = "Output")]
    append: bool,
    /// Write to this open descriptor
    #[arg(long, value_name = "N", conflicts_with = "output", help_heading = "Output")]
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    log_fd: Option<i32>,
    /// Do not group digits as the locale does
    #[arg(long, overrides_with = "_big_num", help_heading = "Output")]
    no_big_num: bool,
    #[arg(short = 'B', long = "big-num", hide = true)]
    _big_num: bool,
    /// With -x, do not begin the lines of --summary with that word
    #[arg(long, help_heading = "Output")]
    no_csv_summary: bool,
    /// Clear the terminal before each interval
    #[arg(long, help_heading = "Output")]
    pub interval_clear: bool,
    /// Print nothing but errors
    #[arg(long, help_heading = "Output")]
    pub quiet: bool,
}

fn cache_level(text: &str) -> Result<u32, &'static str> {
    text.strip_prefix(['L', 'l']).and_then(|level| level.parse().ok()).ok_or("give a level, as in L2")
}

impl DisplayArgs {
    pub fn scope(&self) -> Scope {
        let flags = [
            (self.no_aggr || self.no_merge, Scope::Cpu),
            (self.per_thread, Scope::Thread),
            (self.per_core, Scope::Core),
            (self.per_cache.is_some(), Scope::Cache),
            (self.per_cluster, Scope::Cluster),
            (self.per_die, Scope::Die),
            (self.per_socket, Scope::Socket),
            (self.per_node, Scope::Node),
        ];
        flags.into_iter().find(|(is_set, _)| *is_set).map_or(Scope::Whole, |(_, scope)| scope)
    }

    /// The layout, without its slots.
    pub fn layout(&self) -> Layout {
        Layout {
            scope: self.scope(),
            repeats_core_sums: self.percore_show_thread,
            merges_kinds: self.hybrid_merge,
            is_unscaled: self.no_scale,
            ..Layout::default()
        }
    }

    /// Whether the output is for people, so that remarks can go beside it.
    pub fn is_text(&self) -> bool {
        self.field_separator.is_none() && !self.json_output
    }

    pub fn summary_period(&self) -> Period {
        if self.no_csv_summary { Period::Whole } else { Period::Summary }
    }

    pub fn printer(&self, scope: Scope, subject: String) -> Printer {
        let form = match &self.field_separator {
            Some(separator) => {
                Form::Separated(if separator == "\\t" { "\t".into() } else { separator.clone() })
            }
            None if self.json_output => Form::Json,
            None => {
                let [decimal, thousands] = ferf_host::number_marks();
                Form::Text(Marks {
                    decimal,
                    thousands: if self.no_big_num { String::new() } else { thousands },
                })
            }
        };
        Printer { form, scope, subject, is_metric_only: self.metric_only }
    }

    /// Where the counts go: to `path`, or else as the flags say. Call this while no other file is open.
    pub fn open_output(&self, path: Option<&Path>) -> anyhow::Result<BufWriter<Box<dyn Write>>> {
        let out: Box<dyn Write> = match (path.filter(|path| *path != Path::new("-")), self.log_fd) {
            _ if self.quiet => Box::new(io::sink()),
            (Some(path), _) => {
                Box::new(self.create(path).with_context(|| format!("cannot write {}", path.display()))?)
            }
            (_, Some(number)) => Box::new(ferf_host::channel::writer(number).context("cannot use --log-fd")?),
            _ => Box::new(io::stderr()),
        };
        Ok(BufWriter::with_capacity(64 << 10, out))
    }

    fn create(&self, path: &Path) -> io::Result<File> {
        let mut file =
            File::options().create(true).write(true).append(self.append).truncate(!self.append).open(path)?;
        if !self.json_output {
            let head = format!("# started on {}\n\n", jiff::Zoned::now().strftime("%a %b %e %H:%M:%S %Y"));
            file.write_all(head.as_bytes())?;
        }
        Ok(file)
    }
}
