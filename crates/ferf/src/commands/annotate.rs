//! `ferf annotate`: the samples on each instruction of the hot functions.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use ferf_analysis::annotation::{AnnotationSpec, Annotator, HotFunction};
use ferf_analysis::{Detail, Names, Naming, Profile};
use ferf_binaries::SourceFiles;
use ferf_disasm::Syntax;
use ferf_views::annotate::{self, AnnotateSpec, Form, Measure};
use ferf_views::notes;
use ferf_views::report::Grouping;

use super::report;
use crate::input::InputArgs;
use crate::itrace::{ItraceArgs, Usage};
use crate::output;
use crate::progress::Progress;
use crate::selection::{FilterArgs, NamingArgs};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ferf annotate -l --percent-limit 5\n  ferf annotate --stdio2 -M intel main",
    mut_arg("max_stack", |arg| arg.hide(true))
)]
pub struct Args {
    /// The function to annotate [default: all that have samples, the hottest first]
    #[arg(value_name = "FUNCTION", conflicts_with = "symbol")]
    function: Option<String>,
    /// The same as FUNCTION
    #[arg(short, long, value_name = "FUNCTION")]
    symbol: Option<String>,
    #[command(flatten)]
    input: InputArgs,
    /// Write each BPF or JIT function that has samples to this folder as an ELF file, in place of the usual output
    #[arg(long, value_name = "DIR", conflicts_with = "DisplayArgs")]
    emit_elf: Option<PathBuf>,
    /// Say nothing of functions whose code is not at hand
    #[arg(long)]
    skip_missing: bool,
    /// Print no warnings
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    display: DisplayArgs,
    #[command(flatten)]
    itrace: ItraceArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    naming: NamingArgs,
}

#[derive(clap::Args)]
struct DisplayArgs {
    /// Print each instruction with its address, which is the default
    #[arg(long, overrides_with_all = ["stdio2", "json"])]
    stdio: bool,
    /// Print labels and arrows for jumps, in place of addresses
    #[arg(long, overrides_with = "json")]
    stdio2: bool,
    #[arg(long, hide = true)]
    tui: bool,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["group", "show_nr_samples", "show_total_period", "print_line", "asm_raw", "full_paths", "stdio_color"])]
    json: bool,
    /// List each function's hottest source lines before its instructions
    #[arg(short = 'l', long)]
    print_line: bool,
    /// The syntax of x86 instructions
    #[arg(short = 'M', long, value_parser = ["att", "intel"], value_name = "STYLE")]
    disassembler_style: Option<String>,
    /// Show the number of samples, in place of a percentage
    #[arg(short = 'n', long, conflicts_with = "show_total_period")]
    show_nr_samples: bool,
    /// Show the sum of the samples' periods, in place of a percentage
    #[arg(long)]
    show_total_period: bool,
    /// Whether percentages are of the function or of the recording, and of periods or of samples
    #[arg(long, value_parser = ["local-period", "global-period", "local-hits", "global-hits"], value_name = "TYPE")]
    percent_type: Option<String>,
    /// Leave out functions under this percentage
    #[arg(long, value_parser = report::percentage, value_name = "PERCENT")]
    percent_limit: Option<f64>,
    /// Put events side by side, even if they were not recorded as a group
    #[arg(long, overrides_with = "no_group")]
    group: bool,
    /// Annotate each event apart
    #[arg(long)]
    no_group: bool,
    /// Leave the source lines out
    #[arg(long, overrides_with = "source")]
    no_source: bool,
    #[arg(long, hide = true)]
    source: bool,
    /// Show each instruction's bytes
    #[arg(long, overrides_with = "no_asm_raw")]
    asm_raw: bool,
    #[arg(long, hide = true)]
    no_asm_raw: bool,
    /// Print binaries and source files with their folders
    #[arg(short = 'P', long)]
    full_paths: bool,
    /// Look for source files under this folder first
    #[arg(long, value_name = "DIR", conflicts_with = "no_source")]
    prefix: Option<PathBuf>,
    /// Drop this many leading folders from their paths
    #[arg(long, value_name = "N", requires = "prefix")]
    prefix_strip: Option<usize>,
    /// Have this objdump, GNU's or LLVM's, word the instructions
    #[arg(long, value_name = "PROGRAM")]
    objdump: Option<PathBuf>,
    /// When to colour hot instructions [default: auto, on a terminal]
    #[arg(long, value_parser = ["always", "never", "auto"], num_args = 0..=1, default_missing_value = "always", value_name = "WHEN")]
    stdio_color: Option<String>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    output::refuse_browser(args.display.tui)?;
    let mut options = args.naming.options()?;
    ensure!(options.max_stack.is_none(), "annotate shows no stacks, so --max-stack does not apply");
    if let Some(prefix) = &args.display.prefix {
        ensure!(prefix.is_dir(), "--prefix takes a folder, unlike {}", prefix.display());
    }
    let mut reader = args.input.open()?;
    options.tracer = args.itrace.tracer(&mut reader, Usage::of("i1i"))?;
    options.filter = args.filter.filter(&reader)?;
    crate::debuginfod::fetch_hot(&reader, &mut options)?;
    let progress = Progress::show(&mut options);
    let profile = Profile::fold(&mut reader, &options, Detail { callees: true, ..Detail::default() })?;
    drop(progress);
    let warn = |lines: Vec<String>| output::warn(lines.into_iter().filter(|_| !args.quiet));
    warn(notes::about_input(&profile.summary));
    ensure!(profile.kept_samples() > 0, report::no_samples(&profile));

    let spec = args.display.annotation_spec();
    let sources = SourceFiles::new(
        args.display.prefix.clone(),
        args.display.prefix_strip.unwrap_or(0),
        options.search.symfs.clone(),
    );
    let annotator = Annotator::new(&profile, &spec, &sources);
    let unnamed =
        || notes::about_profile(&profile, &Names::new(&profile, Naming::default(), &options.filter));
    let wanted = args.function.as_deref().or(args.symbol.as_deref());
    let functions = chosen(annotator.functions(&options.filter), wanted).inspect_err(|_| warn(unnamed()))?;
    if let Some(folder) = &args.emit_elf {
        return emit_elf(&functions, folder, |line| {
            warn(line.into_iter().filter(|_| !args.skip_missing).collect())
        });
    }
    let outcome = output::to_stdout(|out| {
        annotate::write(out, &profile, &annotator, &functions, &args.display.spec(args.naming.inlines()))
    })?;
    if outcome.annotated == 0 {
        ensure!(!outcome.skipped.is_empty(), "no function reaches --percent-limit; lower it");
        output::warn(outcome.skipped);
        return Ok(ExitCode::FAILURE);
    }
    if !args.skip_missing {
        warn(outcome.skipped);
    }
    if wanted.is_none() && !options.filter.limits_code() && !args.quiet {
        warn(unnamed());
    }
    super::leave_to_exit(functions);
    super::leave_to_exit(profile);
    Ok(ExitCode::SUCCESS)
}

/// The functions of one name, or all.
fn chosen<'a>(functions: Vec<HotFunction<'a>>, wanted: Option<&str>) -> anyhow::Result<Vec<HotFunction<'a>>> {
    ensure!(!functions.is_empty(), "no named function has samples that pass the filters; see `ferf report`");
    let Some(wanted) = wanted else { return Ok(functions) };
    let (exact, others): (Vec<_>, Vec<_>) =
        functions.into_iter().partition(|function| *function.name == *wanted);
    if exact.is_empty() {
        let near = others.iter().filter(|function| function.name.contains(wanted));
        let mut near: Vec<_> = near.map(|function| format!("'{}'", function.name)).collect();
        near.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        near.dedup();
        let remedy = if near.is_empty() {
            "`ferf report` lists those that have".into()
        } else {
            format!("these have: {}", notes::some_of(&near))
        };
        bail!("no function named '{wanted}' has samples; {remedy}");
    }
    Ok(exact)
}

/// Writes the generated functions, and lists the files. A name holds a hash, since names and addresses are reused.
fn emit_elf(
    functions: &[HotFunction<'_>],
    folder: &Path,
    warn: impl Fn(Vec<String>),
) -> anyhow::Result<ExitCode> {
    let mut paths = BTreeSet::new();
    for (name, function) in functions.iter().filter_map(|hot| Some((&hot.name, hot.generated()?))) {
        let elf = match function.to_elf() {
            Ok(elf) => elf,
            Err(missing) => {
                warn(vec![format!("Cannot write {name}: {missing}; {}.", missing.remedy())]);
                continue;
            }
        };
        let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
        let stem: String = name.chars().take(100).map(plain).collect();
        let path = folder.join(format!(
            "{stem}-{:x}-{}.elf",
            function.address,
            ferf_binaries::hex(&elf.build_id[..4])
        ));
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        output::to_path(&path, |out| out.write_all(&elf.bytes))?;
        paths.insert(path);
    }
    ensure!(
        !paths.is_empty(),
        "no BPF or jitdump function has both samples and code, and --emit-elf writes no others"
    );
    output::to_stdout(|out| paths.iter().try_for_each(|path| writeln!(out, "{}", path.display())))?;
    Ok(ExitCode::SUCCESS)
}

impl DisplayArgs {
    fn annotation_spec(&self) -> AnnotationSpec {
        let is_intel = self.disassembler_style.as_deref() == Some("intel");
        AnnotationSpec {
            syntax: if is_intel { Syntax::Intel } else { Syntax::Att },
            objdump: self.objdump.clone(),
            lines: !self.no_source || self.print_line,
            source_text: !self.no_source,
        }
    }

    fn spec(&self, inlines: bool) -> AnnotateSpec {
        let percent_type = self.percent_type.as_deref().unwrap_or_default();
        AnnotateSpec {
            form: match (self.json, self.stdio2) {
                (true, _) => Form::Json,
                (false, true) => Form::Arrows,
                (false, false) => Form::Addresses,
            },
            measure: match (self.show_nr_samples, self.show_total_period) {
                (true, _) => Measure::Samples,
                (false, true) => Measure::Period,
                (false, false) => Measure::Percent,
            },
            is_global: percent_type.starts_with("global"),
            counts_hits: percent_type.ends_with("hits"),
            grouping: Grouping::chosen(self.group, self.no_group || self.json),
            percent_limit: self.percent_limit.unwrap_or(0.0),
            shows_source: !self.no_source,
            inlines,
            shows_hot_lines: self.print_line,
            shows_bytes: self.asm_raw,
            full_paths: self.full_paths,
            is_coloured: match self.stdio_color.as_deref() {
                None | Some("auto") => io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none(),
                Some(when) => when == "always",
            },
        }
    }
}
