//! `ferf script`: every sample in time order.

use std::io::{self, IsTerminal};
use std::os::unix::fs::FileTypeExt;
use std::process::ExitCode;

use ferf_abi::RecordType;
use ferf_views::script::{FieldRequest, Lanes, ScriptSpec, Since};
use ferf_views::{notes, script};

use super::container::ContainerArgs;
use crate::input::InputArgs;
use crate::itrace::{ItraceArgs, Usage};
use crate::output;
use crate::progress::Progress;
use crate::selection::{FilterArgs, NamingArgs};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferf script -F comm,tid,time,ip,sym --ns\n  ferf script --call-trace")]
// To perf's `script`, -d is --debug-mode.
#[command(mut_arg("dsos", |flag| flag.short(None)))]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    /// The fields to print, or +FIELD and -FIELD to change the default ones; KIND:FIELDS for one kind of event
    #[arg(short = 'F', long, allow_hyphen_values = true, value_name = "FIELD,...")]
    fields: Vec<FieldRequest>,
    /// Print each sample on one line, without its stack
    #[arg(short = 'G', long)]
    hide_call_graph: bool,
    /// Print times to the nanosecond
    #[arg(long)]
    ns: bool,
    /// Print times since the first line's
    #[arg(long, conflicts_with_all = ["deltatime", "json"])]
    reltime: bool,
    /// Print times since the line before
    #[arg(long, conflicts_with = "json")]
    deltatime: bool,
    /// Print vector registers as numbers of this type: f32, f64, or i, u or x with 8, 16, 32 or 64
    #[arg(long, value_name = "TYPE")]
    lanes: Option<Lanes>,
    /// Print each sample as one line of JSON
    #[arg(long, conflicts_with_all = ["ShownArgs", "ContainerArgs", "ns"])]
    json: bool,
    /// Print source files with their folders
    #[arg(long)]
    full_source_path: bool,
    #[command(flatten)]
    itrace: ItraceArgs,
    #[command(flatten)]
    traced: TracedArgs,
    #[command(flatten)]
    shown: ShownArgs,
    #[command(flatten)]
    container: ContainerArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    naming: NamingArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum InstructionForm {
    Raw,
    Disasm,
}

#[derive(clap::Args)]
#[group(multiple = false, conflicts_with_all = ["json", "ContainerArgs"])]
#[command(next_help_heading = "Hardware traces")]
struct TracedArgs {
    /// Print each call, indented by its depth
    #[arg(long)]
    call_trace: bool,
    /// Print each return too
    #[arg(long)]
    call_ret_trace: bool,
    /// Print each instruction, as bytes or as text
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "raw", value_name = "FORM")]
    insn_trace: Option<InstructionForm>,
}

impl TracedArgs {
    /// The letters of `--itrace` and the fields that the flag stands for.
    fn meaning(&self) -> Option<(&'static str, &'static str)> {
        match self.insn_trace {
            Some(InstructionForm::Raw) => Some(("i0nse", "+insn,-event,-period")),
            Some(InstructionForm::Disasm) => Some(("i0nse", "+disasm,-event,-period")),
            None if self.call_trace => Some(("cewp", "-ip,-addr,-event,-period,+callindent")),
            None => self.call_ret_trace.then_some(("crewp", "-ip,-addr,-event,-period,+callindent,+flags")),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Other records")]
struct ShownArgs {
    /// Print forks, exits and changes of name
    #[arg(long)]
    show_task_events: bool,
    /// Print mappings
    #[arg(long)]
    show_mmap_events: bool,
    /// Print context switches
    #[arg(long)]
    show_switch_events: bool,
    /// Print namespaces
    #[arg(long)]
    show_namespace_events: bool,
    /// Print control groups
    #[arg(long)]
    show_cgroup_events: bool,
    /// Print losses
    #[arg(long)]
    show_lost_events: bool,
    /// Print the ends of rounds
    #[arg(long)]
    show_round_events: bool,
    /// Print BPF programs and kernel symbols
    #[arg(long)]
    show_bpf_events: bool,
    /// Print changes to kernel code, and kernel symbols
    #[arg(long)]
    show_text_poke_events: bool,
}

impl ShownArgs {
    fn records(&self) -> Vec<RecordType> {
        let choices: [(bool, &[RecordType]); 9] = [
            (self.show_task_events, &[RecordType::COMM, RecordType::FORK, RecordType::EXIT]),
            (self.show_mmap_events, &[RecordType::MMAP, RecordType::MMAP2]),
            (self.show_switch_events, &[RecordType::SWITCH, RecordType::SWITCH_CPU_WIDE]),
            (self.show_namespace_events, &[RecordType::NAMESPACES]),
            (self.show_cgroup_events, &[RecordType::CGROUP]),
            (self.show_lost_events, &[RecordType::LOST]),
            (self.show_round_events, &[RecordType::FINISHED_ROUND]),
            (self.show_bpf_events, &[RecordType::KSYMBOL, RecordType::BPF_EVENT, RecordType::BPF_METADATA]),
            (self.show_text_poke_events, &[RecordType::KSYMBOL, RecordType::TEXT_POKE]),
        ];
        choices.into_iter().filter(|(is_shown, _)| *is_shown).flat_map(|(_, kinds)| kinds).copied().collect()
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut reader = args.input.open()?;
    if args.container.print(&mut reader, args.input.path(), false)? {
        return Ok(ExitCode::SUCCESS);
    }
    let mut options = args.naming.options()?;
    let (implied, implied_fields) = args.traced.meaning().unzip();
    let mut spec = ScriptSpec {
        fields: implied_fields.map(str::parse).transpose()?.into_iter().chain(args.fields.clone()).collect(),
        stacks: !args.hide_call_graph,
        inlines: args.naming.inlines(),
        nanoseconds: args.ns || implied.is_some(),
        since: args.reltime.then_some(Since::First).or(args.deltatime.then_some(Since::Previous)),
        lanes: args.lanes,
        is_json: args.json,
        full_source_path: args.full_source_path,
        shown_records: args.shown.records(),
        has_trace: false,
        dso_width: args.traced.call_trace.then_some(50),
    };
    let usage = Usage {
        implied: implied.unwrap_or_default(),
        counts_depth: spec.indents_calls(),
        ..Usage::of("cxwpIe")
    };
    options.tracer = args.itrace.tracer(&mut reader, usage)?;
    spec.has_trace = options.tracer.is_some();
    options.filter = args.filter.filter(&reader)?;
    crate::debuginfod::fetch_hot(&reader, &mut options)?;
    // On a terminal or through a pager, the output itself shows progress, and a line over it would garble it.
    let mut out = output::stdout()?;
    let progress = (!io::stdout().is_terminal() && !out.metadata()?.file_type().is_fifo())
        .then(|| Progress::show(&mut options));
    let summary = script::write(&mut out, &mut reader, &options, &spec)?;
    drop(progress);
    output::warn(notes::about_input(&summary));
    Ok(ExitCode::SUCCESS)
}
