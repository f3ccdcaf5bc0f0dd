//! `ferf report`: where the samples fell, summed by sort keys.

mod call_graph;
mod fields;
mod layout;
mod resctrl;

use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use ferf_abi::{BranchSampleType, Event, EventType, Register, RegisterBlock, SampleType, Source};
use ferf_analysis::{Dimension, Names, Profile, SortKey};
use ferf_perfdata::{Form, Reader};
use ferf_views::report::{self, Column, Figure, Grouping, Report, ReportSpec};
use ferf_views::{notes, raw};

use self::call_graph::CallGraphRequest;
pub use self::call_graph::percentage;
use self::layout::Fields;
use super::container::ContainerArgs;
use crate::input::InputArgs;
use crate::itrace::{EVERYTHING, ItraceArgs, Usage};
use crate::output;
use crate::progress::Progress;
use crate::selection::{FilterArgs, NamingArgs};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferf report --no-children -g none --sort dso,symbol --percent-limit 1")]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// Print text, which is the default
    #[arg(long, overrides_with = "json")]
    stdio: bool,
    #[arg(long, hide = true)]
    tui: bool,
    /// When to colour the text, which ferf never does
    #[arg(long = "stdio-color", value_name = "WHEN", value_parser = ["never", "auto"])]
    _stdio_color: Option<String>,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["hierarchy", "header", "stats", "group", "field_separator"])]
    json: bool,
    /// What tells rows apart, such as comm,dso,symbol,srcline or a tracepoint's field; start with + to add to the default
    #[arg(short, long, value_name = "KEY,...")]
    sort: Option<String>,
    /// The columns: any of overhead, overhead_children, sample and period, then sort keys; start with + to add
    #[arg(short = 'F', long, value_name = "FIELD,...", value_parser = Fields::parse)]
    #[arg(conflicts_with_all = ["json", "hierarchy", "stats", "resctrl"])]
    fields: Option<Fields>,
    /// The length of each slice of the sort key time, in s, ms, us or ns [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = layout::nanoseconds)]
    time_quantum: Option<u64>,
    /// Give callers a row with the weight of all that they call [default with stacks]
    #[arg(long, overrides_with = "no_children")]
    children: bool,
    /// Count each sample only for the code that it was taken in
    #[arg(long)]
    no_children: bool,
    /// The graph under each row: graph|fractal|flat|folded|none, a threshold, a limit, caller|callee,
    /// function|srcline|address, percent|period|count
    #[arg(short = 'g', long, num_args = 0..=1, default_missing_value = "", value_parser = CallGraphRequest::parse, value_name = "WORD,...")]
    call_graph: Option<CallGraphRequest>,
    /// Leave the graphs out, as -g none does
    #[arg(long, overrides_with = "call_graph")]
    no_call_graph: bool,
    /// Lead graphs from callers to callees
    #[arg(short = 'G', long)]
    inverted: bool,
    /// Show the number of samples
    #[arg(short = 'n', long)]
    show_nr_samples: bool,
    /// Show the sum of the samples' periods
    #[arg(long)]
    show_total_period: bool,
    /// Put this between columns; its first character becomes a dot inside them
    #[arg(short = 't', long, value_name = "SEPARATOR")]
    field_separator: Option<String>,
    /// Make each sort key a level of a tree
    #[arg(short = 'H', long)]
    hierarchy: bool,
    /// Put events side by side, even if they were not recorded as a group
    #[arg(long, overrides_with = "no_group")]
    group: bool,
    /// Give each event its own table
    #[arg(long)]
    no_group: bool,
    /// Count recorded branches in place of samples [default with branches]
    #[arg(short, long, overrides_with = "no_branch_stack")]
    branch_stack: bool,
    /// Count samples even if branches were recorded
    #[arg(long)]
    no_branch_stack: bool,
    /// Leave out rows and branches under this percentage
    #[arg(long, value_parser = percentage, value_name = "PERCENT")]
    percent_limit: Option<f64>,
    /// Whether percentages are of all samples, or of those that pass the filters
    #[arg(long, value_parser = ["absolute", "relative"])]
    percentage: Option<String>,
    /// Leave out rows with no function name
    #[arg(short = 'U', long)]
    hide_unresolved: bool,
    /// Print binaries with their folders
    #[arg(short, long, conflicts_with_all = ["stats", "resctrl"])]
    verbose: bool,
    /// Print rows alone
    #[arg(short, long)]
    quiet: bool,
    /// Print times to the nanosecond
    #[arg(long)]
    ns: bool,
    /// Print source files with their folders
    #[arg(long)]
    full_source_path: bool,
    /// Show the cache occupancy and memory bandwidth of each interval, beside the functions that ran in it
    #[arg(long, conflicts_with_all = ["sort", "children", "call_graph", "inverted", "show_total_period"])]
    #[arg(conflicts_with_all = ["field_separator", "hierarchy", "group", "branch_stack", "percentage"])]
    #[arg(conflicts_with_all = ["hide_unresolved", "ns", "full_source_path", "show_nr_samples", "stats"])]
    #[arg(conflicts_with = "max_stack")]
    resctrl: bool,
    /// Count the records of each type, in place of the usual output
    #[arg(long, conflicts_with = "FilterArgs")]
    stats: bool,
    #[command(flatten)]
    itrace: ItraceArgs,
    #[command(flatten)]
    container: ContainerArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    naming: NamingArgs,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    output::refuse_browser(args.tui)?;
    let mut reader = args.input.open()?;
    if args.container.print(&mut reader, args.input.path(), true)? {
        return Ok(ExitCode::SUCCESS);
    }
    if args.stats {
        output::warn_of_damage(output::to_stdout(|out| raw::write_stats(out, &mut reader))?);
        return Ok(ExitCode::SUCCESS);
    }
    if args.resctrl {
        return resctrl::run(args, reader).map(|()| ExitCode::SUCCESS);
    }
    let mut options = args.naming.options()?;
    options.tracer =
        args.itrace.tracer(&mut reader, Usage { defaults: ["iyxwpIegG", EVERYTHING], ..Usage::default() })?;
    let spec = args.spec(&reader)?;
    options.filter = args.filter.filter(&reader)?;
    crate::debuginfod::fetch_hot(&reader, &mut options)?;
    let progress = Progress::show(&mut options);
    let profile = Profile::fold(&mut reader, &options, spec.detail())?;
    let names = Names::new(&profile, spec.naming(), &options.filter);
    drop(progress);

    let report = Report { profile: &profile, names: &names, filter: &options.filter, spec: &spec };
    output::to_stdout(|out| {
        if args.json {
            return report::write_json(out, &report);
        }
        if !(args.quiet || args.container.header) {
            writeln!(
                out,
                "# To display the perf.data header info, please use --header/--header-only options.\n#"
            )?;
        }
        report::write_text(out, &report)
    })?;
    output::warn(notes::about_input(&profile.summary));
    if profile.totals.iter().all(|total| total.samples == 0) {
        output::warn([no_samples(&profile).into()]);
    }
    super::leave_to_exit((profile, names));
    Ok(ExitCode::SUCCESS)
}

pub fn no_samples(profile: &Profile) -> &'static str {
    if profile.summary.samples == 0 {
        "the recording has no samples; record for longer, or with a higher -F"
    } else {
        "no samples pass the filters; widen or drop them"
    }
}

impl Args {
    fn spec(&self, reader: &Reader) -> anyhow::Result<ReportSpec> {
        let events = &reader.description().events[..];
        let any_has = |field: SampleType| events.iter().any(|event| event.attr.sample_type.intersects(field));
        let has_branches = events.iter().any(|Event { attr, .. }| {
            attr.sample_type.contains(SampleType::BRANCH_STACK)
                && !attr.branch_sample_type.contains(BranchSampleType::CALL_STACK)
        });
        ensure!(has_branches || !self.branch_stack, "the recording has no branches; record with -b");
        let has_stacks = any_has(SampleType::CALLCHAIN | SampleType::STACK_USER);
        ensure!(
            has_stacks || !self.call_graph.is_some_and(CallGraphRequest::wants_graphs),
            "the recording has no stacks; record with -g"
        );
        ensure!(
            self.field_separator.as_deref() != Some("."),
            "a dot cannot separate columns, since it stands for separators in them"
        );

        let branches = has_branches && !self.no_branch_stack;
        ensure!(
            !(branches && (self.children || self.call_graph.is_some_and(CallGraphRequest::wants_graphs))),
            "-g and --children do not apply to branches; add --no-branch-stack"
        );
        let is_traced = reader.header().form != Form::Pipe
            && events.iter().all(|event| event.attr.kind == EventType::TRACEPOINT);
        let columns = self.columns(
            reader.description(),
            match (branches, is_traced) {
                (true, _) => "comm,dso_from,symbol_from,symbol_to,cycles",
                (false, true) => "trace",
                (false, false) => "comm,dso,symbol",
            },
        )?;
        for column in &columns {
            ensure!(
                branches || !column.is_for_branches(),
                "the sort key {} needs branches; record with -b",
                column.name
            );
            if let Some((_, flag)) = needs(column.key).filter(|(field, _)| !any_has(*field)) {
                bail!("the recording lacks what the sort key {} needs; record with {flag}", column.name);
            }
        }
        let has_stacks = has_stacks && !branches;
        let fields = self.fields.clone().unwrap_or_default();
        let wants_children = fields.figures.contains(&Figure::Children);
        let children = has_stacks && !self.no_children && (wants_children || !fields.is_whole);
        ensure!(
            children || !wants_children,
            "overhead_children needs stacks, and no --no-children; record with -g"
        );
        let usual = [
            (children, Figure::Children),
            (true, Figure::Own),
            (self.show_nr_samples, Figure::Samples),
            (self.show_total_period, Figure::Period),
        ];
        let request = self.call_graph.unwrap_or_default().with_threshold(self.percent_limit);
        Ok(ReportSpec {
            columns,
            branches,
            children,
            graph: request.style(children || self.inverted).filter(|_| has_stacks && !self.no_call_graph),
            inlines: self.naming.inlines(),
            grouping: Grouping::chosen(self.group, self.json || self.no_group),
            is_hierarchy: self.hierarchy,
            is_relative: self.percentage.as_deref() == Some("relative"),
            percent_limit: self.percent_limit.unwrap_or(0.0),
            hides_unnamed: self.hide_unresolved,
            figures: fields.figures_with(usual),
            order: fields.figures.first().copied().filter(|_| fields.is_whole && self.sort.is_none()),
            full_binary_path: self.verbose,
            separator: self.field_separator.clone().filter(|separator| !separator.is_empty()),
            is_quiet: self.quiet,
            nanoseconds: self.ns,
            full_source_path: self.full_source_path,
            time_text: self.filter.time.clone(),
        })
    }

    fn columns(&self, description: &ferf_abi::Description, default: &str) -> anyhow::Result<Vec<Column>> {
        let sort = self
            .sort
            .as_deref()
            .map(|sort| sort.strip_prefix('+').map_or(sort.into(), |more| format!("{default},{more}")));
        let sort = self.fields.clone().unwrap_or_default().keys_with(sort.as_deref(), default);
        let mut columns: Vec<Column> = Vec::new();
        // Rows are always in order of their overhead.
        for name in
            sort.split([',', ' ']).filter(|name| !["", "overhead", "overhead_children"].contains(name))
        {
            let unknown = || {
                format!(
                    "ferf cannot sort by '{name}'; the keys are {}",
                    Column::names().collect::<Vec<_>>().join(", ")
                )
            };
            let named = match (name.split_once(':'), Column::named(name)) {
                (Some(("ureg", name)), _) => vec![register_column(description, RegisterBlock::User, name)?],
                (Some(("ireg", name)), _) => {
                    vec![register_column(description, RegisterBlock::Interrupt, name)?]
                }
                (_, Some(column)) if column.name == name || name == "sym" => vec![column],
                // A field's whole name comes before the start of a key's.
                (_, Some(column)) => fields::columns(description, name)
                    .ok()
                    .filter(|own| !own.is_empty())
                    .unwrap_or(vec![column]),
                (_, None) => fields::columns(description, name)?,
            };
            ensure!(!named.is_empty(), unknown());
            for mut column in named {
                if let SortKey::Sample(Dimension::Time(quantum)) = &mut column.key {
                    *quantum = self.time_quantum.unwrap_or(*quantum);
                }
                if !columns.contains(&column) {
                    columns.push(column);
                }
            }
        }
        ensure!(!columns.is_empty(), "--sort or -F needs at least one key, such as symbol");
        ensure!(
            self.time_quantum.is_none() || columns.iter().any(|column| column.name == "time"),
            "--time-quantum needs the sort key time"
        );
        Ok(columns)
    }
}

fn register_column(
    description: &ferf_abi::Description,
    block: RegisterBlock,
    name: &str,
) -> anyhow::Result<Column> {
    let register = description.elf_machine.and_then(|machine| Register::named(machine, name));
    let register = register.with_context(|| {
        format!("'{name}' is no general register of the recorded machine; `ferf script` shows vectors")
    })?;
    let has_it = |Event { attr, .. }: &Event| {
        attr.sample_type.contains(block.field())
            && block.masks(attr)[0] >> register.bit() & 1 != 0
            && register.is_in(attr.simd.regs_enabled != 0)
    };
    let flag = if block == RegisterBlock::User { "--user-regs=" } else { "-I" };
    ensure!(
        description.events.iter().any(has_it),
        "the recording lacks the register {name}; record with {flag}{name}"
    );
    Ok(Column::of_register(block, register))
}

/// The sample field that a sort key reads, and the flag that records it.
fn needs(key: SortKey) -> Option<(SampleType, &'static str)> {
    match key {
        SortKey::Sample(Dimension::Time(_)) => Some((SampleType::TIME, "-T")),
        SortKey::Sample(Dimension::Weight(0)) => Some((SampleType::WEIGHT | SampleType::WEIGHT_STRUCT, "-W")),
        SortKey::Sample(Dimension::Weight(_)) => Some((SampleType::WEIGHT_STRUCT, "-W on a CPU that has it")),
        SortKey::Sample(Dimension::DataAddress) => Some((SampleType::ADDR, "-d")),
        _ => None,
    }
}
