//! `ferf buildid-cache`: adds to, lists and empties the build-id cache that ferf shares with perf.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use ferf_abi::printable;
use ferf_analysis::{HitBinary, Options, hit_binaries};
use ferf_binaries::{Binary, Cache, Entry, Origin, SearchOptions, Tenure, hex, read_build_id};

use crate::input::InputArgs;
use crate::output;

#[derive(clap::Args)]
#[command(arg_required_else_help = true, after_help = "The cache is $PERF_BUILDID_DIR, or else ~/.debug.")]
pub struct Args {
    /// Add these binaries and their debug files, never to be evicted
    #[arg(short, long, value_delimiter = ',', value_name = "FILE,...")]
    add: Vec<PathBuf>,
    /// Remove the builds that these files now are
    #[arg(short, long, value_delimiter = ',', value_name = "FILE,...")]
    remove: Vec<PathBuf>,
    /// Remove every build that was added from these paths
    #[arg(short, long, value_delimiter = ',', value_name = "FILE,...")]
    purge: Vec<PathBuf>,
    /// Remove everything
    #[arg(short = 'P', long)]
    purge_all: bool,
    /// Replace the cache's copies of the builds that these files now are
    #[arg(short, long, value_delimiter = ',', value_name = "FILE,...")]
    update: Vec<PathBuf>,
    /// List the builds in the cache
    #[arg(short, long, conflicts_with_all = ["add", "remove", "purge", "purge_all", "update", "missing"])]
    list: bool,
    /// List the builds that a recording's samples hit and that the cache lacks
    #[arg(short = 'M', long, value_name = "RECORDING")]
    missing: Option<PathBuf>,
    /// Read a recording that belongs to another user
    #[arg(short, long)]
    force: bool,
    /// Say what is added and removed
    #[arg(short, long)]
    verbose: bool,
}

pub fn cache() -> anyhow::Result<Cache> {
    Cache::of(&SearchOptions::default()).context("this user has no home; set PERF_BUILDID_DIR to a folder")
}

/// The binaries on the stacks of a recording's samples.
pub fn binaries_of(recording: &InputArgs) -> anyhow::Result<Vec<HitBinary>> {
    let mut options = Options::default();
    options.search.debuginfod_dir = ferf_debuginfod::cache_folder();
    let (hits, summary) = hit_binaries(&mut recording.open()?, &options, true)?;
    output::warn_of_damage(summary.damage);
    Ok(hits)
}

pub fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes()).into_owned()
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (cache, mut code) = (cache()?, ExitCode::SUCCESS);
    type Change = fn(&Args, &Cache, &Path) -> anyhow::Result<()>;
    let changes: [(_, _, Change); 4] = [
        ("add", &args.add, Args::add),
        ("remove", &args.remove, Args::remove),
        ("purge", &args.purge, Args::purge),
        ("update", &args.update, Args::update),
    ];
    for (verb, paths, change) in changes {
        for path in paths {
            if let Err(error) = change(args, &cache, path) {
                output::warn([format!("cannot {verb} {}: {error:#}", shown(path))]);
                code = ExitCode::FAILURE;
            }
        }
    }
    if args.purge_all {
        args.remove_all(&cache, cache.entries())?;
    }
    let mut lines = BTreeSet::new();
    if args.list {
        lines.extend(
            cache.entries().into_iter().filter(Entry::is_valid).map(|entry| (entry.build_id, entry.name)),
        );
    }
    if let Some(recording) = &args.missing {
        for hit in binaries_of(&InputArgs::named(recording, args.force))? {
            let origin = hit.binary.origin();
            let missing =
                origin.build_id().filter(|id| !cache.entry(id).is_some_and(|entry| entry.is_valid()));
            lines.extend(missing.map(|id| (id.to_vec(), origin.name())));
        }
    }
    output::to_stdout(|out| {
        lines.iter().try_for_each(|(id, name)| writeln!(out, "{} {}", hex(id), shown(name)))
    })?;
    Ok(code)
}

/// A file's real path and build id.
fn identify(path: &Path) -> anyhow::Result<(PathBuf, Vec<u8>)> {
    let path = fs::canonicalize(path)?;
    let id = read_build_id(&path)
        .context("it is no readable ELF file with a build id; link it with --build-id")?;
    Ok((path, id))
}

impl Args {
    fn say(&self, verb: &str, build_id: &[u8], name: &Path) {
        output::warn(self.verbose.then(|| format!("{verb} {} {}", hex(build_id), shown(name))));
    }

    fn add(&self, cache: &Cache, path: &Path) -> anyhow::Result<()> {
        self.store(cache, path, false)
    }

    fn update(&self, cache: &Cache, path: &Path) -> anyhow::Result<()> {
        self.store(cache, path, true)
    }

    /// A stripped file must not take the place of a copy with symbols, unless that is what was asked.
    fn store(&self, cache: &Cache, path: &Path, replaces: bool) -> anyhow::Result<()> {
        let (path, id) = identify(path)?;
        let origin = Origin::File { path: path.clone(), build_id: Some(id.clone()), inode: None };
        for item in Binary::new(origin, Arc::default()).items()? {
            if replaces || !cache.make_lasting(&item)? {
                cache.store(&item.slot, item.size(), item.reader(), Tenure::Lasting)?;
            }
        }
        self.say("added", &id, &path);
        Ok(())
    }

    fn remove(&self, cache: &Cache, path: &Path) -> anyhow::Result<()> {
        self.remove_all(cache, cache.entry(&identify(path)?.1))
    }

    fn purge(&self, cache: &Cache, path: &Path) -> anyhow::Result<()> {
        let names = [path.to_owned(), fs::canonicalize(path).or_else(|_| std::path::absolute(path))?];
        self.remove_all(cache, cache.entries().into_iter().filter(|entry| names.contains(&entry.name)))
    }

    fn remove_all(&self, cache: &Cache, entries: impl IntoIterator<Item = Entry>) -> anyhow::Result<()> {
        entries.into_iter().try_for_each(|entry| {
            let cannot = || format!("cannot remove {} from {}", shown(&entry.name), cache.root().display());
            cache
                .remove(&entry)
                .with_context(cannot)
                .inspect(|()| self.say("removed", &entry.build_id, &entry.name))
        })
    }
}
