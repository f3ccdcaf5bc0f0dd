//! Where results and warnings go.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use ferf_abi::Damage;
use ferf_analysis::Summary;
use ferf_views::notes;

pub const CLEAR_TERMINAL: &str = "\x1b[H\x1b[2J";
const BUFFER_SIZE: usize = 64 << 10;

/// Standard output without the standard library's search for line ends.
pub fn stdout() -> io::Result<File> {
    let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A larger pipe means fewer switches to its reader. This fails on anything else, which is fine.
    let _ = rustix::pipe::fcntl_setpipe_size(&file, 1 << 20);
    Ok(file)
}

/// Buffers what `write` writes to standard output.
pub fn to_stdout<T>(write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<T>) -> anyhow::Result<T> {
    stdout().and_then(|file| buffered(&file, write)).context("cannot write the output")
}

/// Writes a file, or standard output for `-`. An earlier file stays whole until the new one is.
pub fn to_path(
    path: &Path,
    write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
) -> anyhow::Result<()> {
    if path == Path::new("-") {
        return to_stdout(write);
    }
    let replace = || {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|file| !file.is_file()) {
            return buffered(&File::options().write(true).open(path)?, write);
        }
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let permissions = existing.map_or(Permissions::from_mode(0o666), |file| file.permissions());
        let new = tempfile::Builder::new()
            .prefix(".ferf-")
            .permissions(permissions)
            .tempfile_in(target.parent().unwrap_or(&target))?;
        buffered(new.as_file(), write)?;
        Ok(new.persist(&target).map(drop)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

fn buffered<T>(file: &File, write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<T>) -> io::Result<T> {
    let mut out = BufWriter::with_capacity(BUFFER_SIZE, file);
    write(&mut out).and_then(|result| out.flush().map(|()| result))
}

/// perf's `--tui` prints text too where there is no terminal.
pub fn refuse_browser(is_wanted: bool) -> anyhow::Result<()> {
    let is_missed = is_wanted && io::stdout().is_terminal();
    anyhow::ensure!(!is_missed, "perf has a browser for --tui, and ferf does not; leave it out to get text");
    Ok(())
}

pub fn warn(lines: impl IntoIterator<Item = String>) {
    for line in lines {
        let prefix = if line.starts_with(' ') { "" } else { "ferf: " };
        let _ = writeln!(io::stderr(), "{prefix}{line}");
    }
}

pub fn warn_of_damage(damage: Option<Damage>) {
    warn(notes::about_input(&Summary { damage, ..Summary::default() }));
}
