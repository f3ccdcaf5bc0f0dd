//! The flags that choose a recording, and the opening of it.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use ferf_perfdata::{OpenError, Reader};

const STDIN: &str = "-";

#[derive(clap::Args)]
pub struct InputArgs {
    /// The recording to read, or - for standard input [default: perf.data, or standard input if it is a pipe]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Read a recording that belongs to another user
    #[arg(short, long)]
    force: bool,
}

impl InputArgs {
    /// For a command that names its recording in another way than by -i.
    pub fn named(path: &Path, force: bool) -> Self {
        Self { input: Some(path.into()), force }
    }

    /// The recording's path; `-` for standard input.
    pub fn path(&self) -> &Path {
        self.input.as_deref().unwrap_or(Path::new(if stdin_is_pipe() { STDIN } else { "perf.data" }))
    }

    /// Opens the recording, and prints what is amiss with it.
    pub fn open(&self) -> anyhow::Result<Reader> {
        let path = self.path();
        let is_stdin = path == Path::new(STDIN);
        if is_stdin && io::stdin().is_terminal() {
            bail!("standard input is a terminal; pipe a recording into it, or name one with -i FILE");
        }
        if !is_stdin && !self.force {
            check_owner(path)?;
        }
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let reader = if is_stdin { Reader::stdin() } else { Reader::open(path) };
        let reader =
            reader.map_err(|error| anyhow!("cannot read {name}: {error}{}", remedy(&error, is_stdin)))?;
        for warning in &reader.header().warnings {
            let _ = writeln!(io::stderr(), "ferf: warning: {name}: {warning}");
        }
        Ok(reader)
    }
}

fn stdin_is_pipe() -> bool {
    rustix::fs::fstat(io::stdin())
        .is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_fifo())
}

/// A recording names files for us to open, so a stranger's is read only on request.
fn check_owner(path: &Path) -> anyhow::Result<()> {
    let trusted = [0, rustix::process::geteuid().as_raw()];
    if fs::metadata(path).is_ok_and(|file| !trusted.contains(&file.uid())) {
        bail!("{} belongs to neither you nor root; pass -f to read it anyway", path.display());
    }
    Ok(())
}

fn remedy(error: &OpenError, is_stdin: bool) -> &'static str {
    match error {
        OpenError::Empty | OpenError::NotARecording if is_stdin => {
            "; to read a file instead, name it with -i FILE"
        }
        OpenError::Empty | OpenError::Damaged(_) => "; copy or record it again",
        OpenError::NotARecording | OpenError::NoMainFile => {
            "; give -i what `ferf record` or `perf record` wrote, unpacked if it was archived"
        }
        OpenError::Io(error) => match error.kind() {
            io::ErrorKind::NotFound => "; make a recording with `ferf record`, or name one with -i FILE",
            io::ErrorKind::PermissionDenied => "; run as its owner, or have it given to you with chown",
            _ => "",
        },
    }
}
