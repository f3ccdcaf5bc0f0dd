//! `--filter` and `--exclude-perf`, which belong to the `-e` before them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};
use ferf_binaries::{Binary, Origin};
use ferf_events::{GroupSpec, Plan};
use ferf_host::Host;

const FLAG: &str = "filter";
const OWN_FLAG: &str = "exclude-perf";
const EVENT_FLAG: &str = "event";

/// For each `-e`, its filters. It must be flattened before that flag, whose field takes its values away.
#[derive(Clone, Debug)]
pub struct Filters(Vec<Vec<String>>);

impl clap::Args for Filters {
    fn augment_args(command: Command) -> Command {
        let help =
            "Narrow the -e before it: 'FIELD > 1' for tracepoints, 'filter FUNCTION @ FILE' for intel_pt";
        let flag = Arg::new(FLAG).long(FLAG).value_name("FILTER").action(ArgAction::Append);
        let own =
            Arg::new(OWN_FLAG).long(OWN_FLAG).num_args(0).default_missing_value("").action(ArgAction::Append);
        let own = own.help("Leave ferf's own events out of the tracepoints of the -e before it");
        command.args([flag.help(help), own].map(|flag| flag.help_heading("Tracing")))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Filters {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let places = |flag| matches.indices_of(flag).into_iter().flatten();
        let mut filters = vec![Vec::new(); places(EVENT_FLAG).count()];
        let written = places(FLAG).zip(matches.get_many::<String>(FLAG).into_iter().flatten().cloned());
        // A filter sees a thread's id, and ferf starts threads later. It names them all alike.
        let others = || format!("common_pid != {} && !(COMM ~ \"ferf-*\")", std::process::id());
        for (place, text) in written.chain(places(OWN_FLAG).map(|place| (place, others()))) {
            let owner = places(EVENT_FLAG).filter(|&event| event < place).count().checked_sub(1);
            let misplaced = || {
                clap::Error::raw(
                    ErrorKind::ArgumentConflict,
                    "--filter must follow its -e, as must --exclude-perf",
                )
            };
            filters[owner.ok_or_else(misplaced)?].push(text);
        }
        Ok(Self(filters))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|filters| *self = filters)
    }
}

impl Filters {
    /// `specs` is what each `-e` names, and `first` the origin of the first of those events.
    pub fn apply(
        &self,
        host: &dyn Host,
        plan: &mut Plan,
        specs: &[Vec<GroupSpec>],
        first: usize,
        follows_tasks: bool,
    ) -> anyhow::Result<()> {
        let mut origins = first..first;
        for (texts, groups) in self.0.iter().zip(specs) {
            ensure!(
                texts.is_empty() || !groups.is_empty(),
                "--filter must follow an -e that names a tracepoint"
            );
            origins = origins.end..origins.end + groups.iter().map(GroupSpec::event_count).sum::<usize>();
            for event in
                plan.events_mut().filter(|event| !texts.is_empty() && origins.contains(&event.origin))
            {
                if event.tracepoint.is_some() {
                    event.filter = Some(all_of(texts));
                    continue;
                }
                ensure!(
                    event.is_tracer(),
                    "--filter cannot apply to {}; put it after an -e that names only tracepoints, or intel_pt",
                    ferf_abi::printable(event.name.as_bytes())
                );
                event.filter_addresses(host, &texts.join(","), follows_tasks, &functions)?;
            }
        }
        Ok(())
    }
}

fn all_of(conditions: &[String]) -> String {
    match conditions {
        [only] => only.clone(),
        _ => format!("({})", conditions.join(") && (")),
    }
}

fn functions(path: &Path, name: &str) -> Result<Vec<Range<u64>>, String> {
    let binary = Binary::new(Origin::File { path: path.into(), build_id: None, inode: None }, Arc::default());
    let found = binary.symbols_named(name).map_err(|missing| format!("{}: {missing}", path.display()))?;
    Ok(found.into_iter().map(|symbol| symbol.start..symbol.end).collect())
}
