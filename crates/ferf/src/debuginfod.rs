//! Asks debuginfod servers for what the hot binaries of a recording lack.

use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use ferf_abi::{Source, printable};
use ferf_analysis::{Options, hit_binaries};
use ferf_binaries::{Binary, Origin, hex, read_build_id};
use ferf_debuginfod::{Client, Kind, Report, Request};

use crate::output;

/// A binary is hot if it is on the stacks of this share of the samples.
const HOT_SHARE: f64 = 0.01;
const REDRAW: Duration = Duration::from_millis(100);

/// Lets `options` find what has been fetched, and fetches more if the user has named servers. That takes a pass
/// of its own over the recording, which a pipe does not allow.
pub fn fetch_hot(source: &dyn Source, options: &mut Options) -> anyhow::Result<()> {
    options.search.debuginfod_dir = ferf_debuginfod::cache_folder();
    let Some(mut client) = Client::from_environment() else { return Ok(()) };
    let Some(mut again) = source.reopen() else { return Ok(()) };
    let is_unwound = source.description().events.iter().all(|event| !event.attr.has_stack_copy());
    let (hits, _) = hit_binaries(&mut *again, options, is_unwound)?;
    for hit in hits.iter().filter(|hit| hit.share >= HOT_SHARE) {
        let origin = hit.binary.origin();
        let (Origin::File { .. }, Some(build_id)) = (origin, origin.build_id()) else { continue };
        // A binary remembers what it did not find, so each question is put to a new one.
        let binary = || Binary::new(origin.clone(), options.search.clone().into());
        if binary().image().is_err() {
            fetch(&mut client, &origin.name(), build_id, Kind::Executable);
        }
        let binary = binary();
        if let Some(build_id) =
            binary.image().ok().and_then(|image| image.build_id()).filter(|_| binary.is_stripped())
        {
            fetch(&mut client, &origin.name(), build_id, Kind::DebugInfo);
        }
    }
    Ok(())
}

fn fetch(client: &mut Client, path: &Path, build_id: &[u8], kind: Kind) {
    let name = printable(path.file_name().unwrap_or_default().as_bytes());
    let what = if kind == Kind::DebugInfo { format!("the symbols of {name}") } else { name.into_owned() };
    let (is_terminal, mut drawn) = (io::stderr().is_terminal(), None::<Instant>);
    let draw = |line: &str| {
        if is_terminal {
            let _ = write!(io::stderr(), "\r{line}\x1b[K");
        }
    };
    let mut show = |report: Report<'_>| match report {
        Report::Progress { .. } if drawn.is_some_and(|drawn| drawn.elapsed() < REDRAW) => {}
        Report::Progress { received, size } => {
            let of_size = size.map_or(String::new(), |size| format!(" of {}", size >> 10));
            draw(&format!("Fetching {what} from debuginfod: {}{of_size} KiB", received >> 10));
            drawn = Some(Instant::now());
        }
        Report::Failure { host, error } => {
            draw("");
            let line = format!(
                "cannot fetch {what} from {host}: {error}; unset DEBUGINFOD_URLS to ask no server, or raise \
                 DEBUGINFOD_TIMEOUT for a slow one"
            );
            output::warn([printable(line.as_bytes()).into_owned()]);
        }
    };
    let is_right = |file: &Path| read_build_id(file).is_some_and(|found| found == build_id);
    let is_fetched =
        client.fetch(&Request { build_id: &hex(build_id), kind, is_right: &is_right }, &mut show);
    draw("");
    output::warn(is_fetched.then(|| format!("fetched {what} from debuginfod")));
}
