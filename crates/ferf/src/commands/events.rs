//! `ferf events`: installs vendors' tables of events and metrics.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use ferf_abi::printable;
use ferf_host::Linux;
use ferf_http::Downloader;
use ferf_tables::store::{self, Collection};
use ferf_tables::{cpu_ids, import};

use crate::output;

const PUBLISHER: &str = "https://raw.githubusercontent.com/intel/perfmon/main";
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Install under this name, in place of what has it [default: the folder's name, or the CPU's id]
    #[arg(long, global = true, value_parser = file_name)]
    name: Option<String>,
    /// Install in this folder, such as /usr/share/ferf/tables [default: $XDG_DATA_HOME/ferf/tables]
    #[arg(long, global = true, value_name = "FOLDER")]
    into: Option<PathBuf>,
    /// Name each entry that is left out
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Install the tables in perf's pmu-events folder, Intel's perfmon, or any folder of their form
    Import {
        /// A folder with a mapfile.csv, or perf's or Linux's source
        folder: PathBuf,
    },
    /// Download and install this CPU's tables from Intel
    Fetch {
        /// Where a copy of Intel's perfmon is served
        #[arg(long, env = "FERF_PERFMON_URL", hide_env_values = true, default_value = PUBLISHER)]
        url: String,
    },
}

fn file_name(text: &str) -> Result<String, &'static str> {
    if text.is_empty() || text.contains('/') {
        Err("a name must not be empty or hold a slash")
    } else {
        Ok(text.into())
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let folder = args.into.or_else(store::user_folder).context("there is no home folder; give --into")?;
    let ids = cpu_ids(&Linux::from_environment());
    let (collection, own_name) = match &args.action {
        Action::Import { folder } => (import::from_folder(folder)?, folder_name(folder)),
        Action::Fetch { url } => (fetch(url, &ids[0])?, ids[0].replace('/', "_")),
    };
    let path = store::path(&folder, &args.name.unwrap_or(own_name));
    let verb = if path.exists() { "Replaced" } else { "Wrote" };
    collection.install(&path)?;
    if args.verbose {
        output::warn(collection.omissions.iter().map(|omission| format!("left out {omission}")));
    } else if let count @ 1.. = collection.omissions.len() {
        output::warn([format!("entries that ferf cannot use were left out ({count}); -v names them")]);
    }
    if !ids.iter().any(|id| collection.covers(id)) {
        output::warn([format!("none of these tables is for this CPU, '{}'", printable(ids[0].as_bytes()))]);
    }
    let [tables, events, metrics] = collection.counts();
    output::to_stdout(|out| {
        writeln!(out, "{verb} {} (tables: {tables}, events: {events}, metrics: {metrics})", path.display())
    })?;
    Ok(ExitCode::SUCCESS)
}

fn folder_name(folder: &Path) -> String {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    folder.file_name().map_or("tables".into(), |name| name.to_string_lossy().into())
}

fn fetch(url: &str, cpu_id: &str) -> anyhow::Result<Collection> {
    ensure!(
        cpu_id.starts_with("GenuineIntel-"),
        "only Intel's tables can be fetched, and this CPU is '{}'; get Linux's source and run \
         `ferf events import tools/perf/pmu-events` there",
        printable(cpu_id.as_bytes())
    );
    let mut downloader = Downloader::new(Some(TIMEOUT), import::SIZE_LIMIT);
    let mut get = |path: &str| {
        let (url, mut bytes) = (format!("{}/{path}", url.trim_end_matches('/')), Vec::new());
        downloader.copy(&url, &mut bytes, &mut |_, _| {}).map_err(|error| error.to_string())?;
        Ok(bytes)
    };
    import::from_perfmon(cpu_id, &mut get)
        .with_context(|| format!("cannot fetch from {}", ferf_http::host(url)))
}
