//! `ferf probe`: adds, lists and removes dynamic tracepoints, and shows where they can go.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use ferf_abi::printable;
use ferf_binaries::SourceFiles;
use ferf_host::{Host, Linux};
use ferf_probes::{
    Filter, Installed, Limits, Listing, Point, Probe, Registry, Request, Subject, find_binary,
};

use crate::output;

pub const EXAMPLES: &str = "Examples:
  ferf probe -x ./server 'handle request->path:string size'   a function, with two of its variables
  ferf probe -x libc 'malloc%return $retval'                  what a library's function returns
  ferf probe -x ./server -L handle                            the lines that can be probed
  ferf probe 'vfs_read count'                                 a function of the kernel
  ferf probe -d 'probe_server:*'                              remove a group";

#[derive(clap::Args, Debug)]
#[command(group(clap::ArgGroup::new("action").required(true).multiple(true).args(["words", "add", "definition", "del", "list", "funcs", "line", "vars"])))]
pub struct Args {
    /// A probe to add: [[GROUP:]EVENT=]POINT [[NAME=]VARIABLE[:TYPE]]...
    #[arg(value_name = "PROBE")]
    words: Vec<String>,
    /// Add a probe
    #[arg(short, long, value_name = "PROBE")]
    add: Vec<String>,
    /// Print a probe's definition for the kernel, and add nothing
    #[arg(short = 'D', long, value_name = "PROBE", conflicts_with_all = ["words", "add", "del"])]
    definition: Vec<String>,
    /// Remove the events that match
    #[arg(short, long, value_name = "[GROUP:]EVENT")]
    del: Vec<String>,
    /// List the probes, or those that match
    #[arg(short, long, value_name = "[GROUP:]EVENT", num_args = 0..=1, default_missing_value = "*", group = "question")]
    list: Option<String>,
    /// List the functions and markers, or those that match
    #[arg(short = 'F', long, value_name = "FILTER", num_args = 0..=1, default_missing_value = "", group = "question")]
    funcs: Option<String>,
    /// Show the lines of FUNCTION[:FIRST[-LAST]] or FILE:FIRST-LAST, numbering those that can be probed
    #[arg(short = 'L', long, value_name = "LINES", group = "question")]
    line: Option<String>,
    /// List the variables that can be read at a point
    #[arg(short = 'V', long, value_name = "POINT", group = "question")]
    vars: Option<String>,
    /// Probe this program or library, and not the kernel
    #[arg(short = 'x', long, value_name = "BINARY", conflicts_with = "vmlinux", action = clap::ArgAction::Append)]
    exec: Vec<String>,
    /// The kernel's ELF file, for its lines and variables
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// Look for source files under this folder
    #[arg(short, long, value_name = "FOLDER", requires = "line")]
    source: Option<PathBuf>,
    /// Show only the functions or variables that match, such as '!_* & *read*'
    #[arg(long, requires = "question", conflicts_with_all = ["list", "line"])]
    filter: Option<String>,
    /// Number an event whose name is taken
    #[arg(short, long)]
    force: bool,
    /// Change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Print no messages but errors
    #[arg(short, long)]
    quiet: bool,
    /// Leave out inlined copies
    #[arg(long)]
    no_inlines: bool,
    /// The most places for one probe
    #[arg(long, value_name = "N", default_value_t = Limits::default().places)]
    max_probes: usize,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let host = &Linux::from_environment();
    let words = Some(args.words.join(" ")).filter(|words| !words.is_empty());
    let texts = args.add.iter().chain(&args.definition).chain(&words);
    let requests = texts.map(|text| Request::parse(text)).collect::<Result<Vec<_>, _>>()?;
    let is_question =
        args.list.is_some() || args.funcs.is_some() || args.line.is_some() || args.vars.is_some();
    ensure!(
        !is_question || requests.is_empty() && args.del.is_empty(),
        "-l, -F, -L and -V cannot go with a probe to add or remove"
    );
    ensure!(args.exec.len() <= 1, "-x is given twice; run ferf once for each binary");
    if let Some(filter) = &args.list {
        return list(host, filter).map(|()| ExitCode::SUCCESS);
    }
    let lines =
        if is_question { args.answer(&args.subject(host, None)?)? } else { args.change(host, &requests)? };
    output::to_stdout(|out| lines.iter().try_for_each(|line| writeln!(out, "{line}")))?;
    Ok(ExitCode::SUCCESS)
}

fn safe(text: &str) -> String {
    printable(text.as_bytes()).into()
}

fn row(group: &str, event: &str, description: &str) -> String {
    safe(&format!("  {:<20} ({description})", format!("{group}:{event}")))
}

fn matching(registry: &Registry<'_>, filter: &str) -> anyhow::Result<Vec<Installed>> {
    let (filter, mut found) = (Filter::parse(filter)?, registry.installed()?);
    found.retain(|it| filter.passes(&[&it.event, &format!("{}:{}", it.group, it.event)]));
    Ok(found)
}

fn list(host: &dyn Host, filter: &str) -> anyhow::Result<()> {
    let (probes, mut subjects) = (matching(&Registry::open(host)?, filter)?, HashMap::new());
    output::to_stdout(|out| {
        probes.iter().try_for_each(|probe| {
            let subject = subjects.entry(&probe.file).or_insert_with(|| probe.subject(host));
            writeln!(out, "{}", row(&probe.group, &probe.event, &probe.describe(subject.as_ref())))
        })
    })
}

impl Args {
    fn say(&self, text: &str) {
        if !self.quiet {
            let _ = writeln!(std::io::stderr(), "{text}");
        }
    }

    fn subject(&self, host: &dyn Host, file: Option<&str>) -> anyhow::Result<Subject> {
        let limits = Limits { places: self.max_probes, skips_inlined: self.no_inlines };
        let is_added = !self.add.is_empty() || !self.words.is_empty();
        Ok(match file.or(self.exec.first().map(String::as_str)) {
            Some(name) => Subject::file(&find_binary(name, &[])?, limits)?,
            None => Subject::kernel(host, self.vmlinux.clone(), !is_added, limits)?,
        })
    }

    /// The lines of `-F`, `-V` or `-L`.
    fn answer(&self, subject: &Subject) -> anyhow::Result<Vec<String>> {
        let filter = |usual| {
            Filter::parse(
                self.funcs.as_deref().filter(|it| !it.is_empty()).or(self.filter.as_deref()).unwrap_or(usual),
            )
        };
        let mut lines = Vec::new();
        if let Some(text) = &self.line {
            let files = SourceFiles::new(self.source.clone(), 0, None);
            for listing in subject.listings(text)? {
                lines.extend(source_lines(&listing, &files)?);
            }
        } else if let Some(point) = &self.vars {
            let filter = filter("*")?;
            lines.push(safe(&format!("Available variables at {point}")));
            for mut scope in subject.scopes(&Point::parse(point)?)? {
                scope.variables.retain(|(_, name)| filter.passes(&[name]));
                lines.push(format!("\t@<{}>", safe(&scope.place)));
                lines.extend(
                    scope.variables.iter().map(|(kind, name)| format!("\t\t{}\t{}", safe(kind), safe(name))),
                );
                lines.extend(scope.variables.is_empty().then(|| "\t\t(No matched variables)".into()));
            }
        } else {
            lines.extend(subject.function_names(&filter("!_*")?).iter().map(|name| safe(name)));
        }
        Ok(lines)
    }

    /// Removes, then adds; or gives the lines of `-D`.
    fn change(&self, host: &dyn Host, requests: &[Request]) -> anyhow::Result<Vec<String>> {
        let (mut probes, mut notices, mut subjects) = (Vec::new(), Vec::new(), HashMap::new());
        for request in requests {
            let file = request.marker_file();
            let subject = subjects.entry(file).or_insert_with(|| self.subject(host, file));
            probes.extend(
                subject
                    .as_ref()
                    .map_err(|error| anyhow::anyhow!("{error}"))?
                    .probes(request, &mut notices)?,
            );
        }
        crate::probed::distinct(notices).iter().for_each(|notice| self.say(&format!("ferf: {notice}")));
        if !self.definition.is_empty() {
            return Ok(probes.iter().flat_map(Probe::lines).map(|line| safe(&line)).collect());
        }
        let registry = Registry::open(host)?;
        let removed = self.remove(&registry, !probes.is_empty())?;
        if !probes.is_empty() {
            self.add(&registry, &mut probes, &removed)?;
        }
        Ok(Vec::new())
    }

    fn remove(&self, registry: &Registry<'_>, is_replacing: bool) -> anyhow::Result<BTreeSet<String>> {
        let (mut removed, mut failure) = (BTreeSet::new(), Ok(()));
        if self.del.is_empty() {
            return Ok(removed);
        }
        let filter = self.del.join("|");
        for probe in matching(registry, &filter)? {
            let name = format!("{}:{}", probe.group, probe.event);
            if removed.insert(name.clone()) {
                match if self.dry_run { Ok(()) } else { registry.remove(&probe) } {
                    Ok(()) => self.say(&format!("Removed event: {}", safe(&name))),
                    failed => failure = failed,
                }
            }
        }
        ensure!(
            is_replacing || !removed.is_empty(),
            "\"{}\" does not hit any event; 'ferf probe -l' lists them",
            safe(&filter)
        );
        Ok(failure.map(|()| removed)?)
    }

    fn add(
        &self,
        registry: &Registry<'_>,
        probes: &mut [Probe],
        removed: &BTreeSet<String>,
    ) -> anyhow::Result<()> {
        let mut taken = BTreeSet::new();
        for Probe { group, event, .. } in &mut *probes {
            let base = event.clone();
            for number in 1.. {
                let name = format!("{group}:{event}");
                let exists = registry.has(group, event) && !removed.contains(&name);
                if exists && !self.force {
                    bail!(
                        "event \"{event}\" already exists; remove it with 'ferf probe -d {name}', or add another with -f"
                    );
                }
                if !exists && taken.insert(name) {
                    break;
                }
                *event = format!("{base}_{number}");
            }
        }
        if !self.dry_run {
            registry.add(probes)?;
        }
        let rows: Vec<_> = probes
            .iter()
            .flat_map(|it| vec![row(&it.group, &it.event, &it.description); it.lines().len()])
            .collect();
        let Probe { group, event, .. } = &probes[probes.len() - 1];
        self.say(&format!("Added new event{}:\n{}", if rows.len() > 1 { "s" } else { "" }, rows.join("\n")));
        self.say(&format!("\nYou can now use it in all perf tools, such as:\n\n\tferf record -e {group}:{event} -aR sleep 1\n"));
        Ok(())
    }
}

fn source_lines(listing: &Listing, files: &SourceFiles) -> anyhow::Result<Vec<String>> {
    let Listing { function, file, base, lines, probed } = listing;
    let source = files
        .get(file)
        .with_context(|| format!("cannot read {}; give the folder that it is under with -s", safe(file)))?;
    ensure!(source.line(*lines.start()).is_some(), "{} has no line {}", safe(file), lines.start());
    let function = function.as_ref().map(|name| format!("{name}@")).unwrap_or_default();
    let line = |number: u32| {
        let text: Vec<_> = source.line(number)?.split(|&byte| byte == b'\t').map(printable).collect();
        let mark = if probed.contains(&number) { (number - base).to_string() } else { String::new() };
        Some(format!("{mark:>7}  {}", text.join("\t")))
    };
    Ok([safe(&format!("<{function}{file}:{}>", lines.start() - base))]
        .into_iter()
        .chain(lines.clone().map_while(line))
        .collect())
}
