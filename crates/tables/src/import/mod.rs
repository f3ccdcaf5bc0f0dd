//! Reads vendors' files: perf's `pmu-events`, and Intel's `perfmon`.

mod fields;
mod mapfile;
mod perf;
mod perfmon;
mod perfmon_metrics;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::store::Collection;

/// The most that is read of one file. Intel's largest is under 10 MiB.
pub const SIZE_LIMIT: u64 = 64 << 20;
const MAPFILE: &str = "mapfile.csv";

/// Reads a folder that has a `mapfile.csv`, or every architecture in a tree of perf's or Linux's source.
pub fn from_folder(folder: &Path) -> Result<Collection, Error> {
    let mut collection = Collection::default();
    for root in roots(folder)? {
        let mapfile = root.join(MAPFILE);
        let rows = mapfile::parse(&mapfile, &read(&mapfile)?)?;
        if rows.iter().any(perfmon::is_dialect) {
            perfmon::add(&mut collection, &root, &rows, &mut read)?;
        } else {
            perf::add(&mut collection, &root, &rows)?;
        }
    }
    match collection.counts() {
        [_, 0, 0] => Err(Error::in_file(folder, "its mapfile.csv leads to no event and no metric")),
        _ => Ok(collection),
    }
}

/// Reads one CPU's files from a copy of `perfmon`. `get` is given each file's path in it.
pub fn from_perfmon(
    cpu_id: &str,
    get: &mut dyn FnMut(&str) -> Result<Vec<u8>, String>,
) -> Result<Collection, Error> {
    let mut get = |path: &Path| get(&path.to_string_lossy()).map_err(|cause| Error::in_file(path, cause));
    let (root, mut collection) = (Path::new(""), Collection::default());
    let mapfile = root.join(MAPFILE);
    let mut rows = mapfile::parse(&mapfile, &get(&mapfile)?)?;
    rows.retain(|row| perfmon::is_dialect(row) && crate::machine::covers(&row.pattern, cpu_id));
    if rows.is_empty() {
        return Err(Error::in_file(&mapfile, format!("it has no table for {cpu_id}")));
    }
    perfmon::add(&mut collection, root, &rows, &mut get)?;
    Ok(collection)
}

fn roots(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    if folder.join(MAPFILE).exists() {
        return Ok(vec![folder.into()]);
    }
    let trees = ["tools/perf/pmu-events/arch", "pmu-events/arch", "arch"].map(|tree| folder.join(tree));
    let mut roots = children(trees.iter().find(|tree| tree.is_dir()).map_or(folder, |tree| tree))?;
    roots.retain(|root| root.join(MAPFILE).exists());
    if roots.is_empty() {
        let cause = "it has no mapfile.csv; give perf's pmu-events folder, or a copy of Intel's perfmon";
        return Err(Error::in_file(folder, cause));
    }
    Ok(roots)
}

/// What a folder holds, sorted, but for hidden files.
fn children(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.map_err(|error| Error::in_file(folder, error))?;
    let shown = entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = shown.map(fs::DirEntry::path).collect();
    paths.sort_unstable();
    Ok(paths)
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let read = || {
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        if File::open(path)?.take(SIZE_LIMIT + 1).read_to_end(&mut bytes)? as u64 > SIZE_LIMIT {
            return Err(io::Error::other(format!("it is larger than {} MiB", SIZE_LIMIT >> 20)));
        }
        Ok(bytes)
    };
    read().map_err(|error| Error::in_file(path, error))
}
