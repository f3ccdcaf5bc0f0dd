//! `ferf archive`: one file that carries a recording's binaries to another machine's build-id cache.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use bzip2::Compression;
use bzip2::bufread::MultiBzDecoder;
use bzip2::write::BzEncoder;
use ferf_binaries::{Cache, Item, Slot, Tenure};
use tar::{EntryType, Header};

use super::buildid_cache::{binaries_of, cache, shown};
use crate::input::InputArgs;
use crate::output;

const SUFFIX: &str = ".tar.bz2";

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferf archive           # then copy perf.data and perf.data.tar.bz2\n  \
                        ferf archive --unpack  # on the other machine")]
pub struct Args {
    /// The recording [default: perf.data]; or with --unpack, the archive [default: the only perf*.tar.bz2 here]
    file: Option<PathBuf>,
    /// Where to write the archive [default: FILE.tar.bz2]
    #[arg(short, long, value_name = "FILE", conflicts_with = "unpack")]
    output: Option<PathBuf>,
    /// Put an archive's files into the build-id cache
    #[arg(long)]
    unpack: bool,
    /// Read a recording that belongs to another user
    #[arg(short, long)]
    force: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if args.unpack {
        let (path, cache) = (args.file.clone().map_or_else(only_archive, Ok)?, cache()?);
        let count = unpack(&path, &cache).with_context(|| format!("cannot unpack {}", path.display()))?;
        output::to_stdout(|out| writeln!(out, "Unpacked {count} files into {}", cache.root().display()))?;
    } else {
        archive(args)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn archive(args: &Args) -> anyhow::Result<()> {
    let recording = args.file.as_deref().unwrap_or("perf.data".as_ref());
    let beside = || recording.components().collect::<PathBuf>().with_added_extension(&SUFFIX[1..]);
    let path = args.output.clone().unwrap_or_else(beside);
    let is_input =
        fs::canonicalize(&path).is_ok_and(|out| fs::canonicalize(recording).is_ok_and(|file| file == out));
    ensure!(!is_input, "{} is the recording itself; give -o another name", path.display());
    let (mut items, mut packed) = (Vec::new(), HashSet::new());
    for hit in binaries_of(&InputArgs::named(recording, args.force))? {
        let origin = hit.binary.origin();
        match hit.binary.items() {
            Ok(found) if packed.insert(origin.build_id().map(<[u8]>::to_vec)) => items.extend(found),
            Ok(_) => {}
            // The kernel's list names its modules.
            Err(_) if matches!(origin, ferf_binaries::Origin::Module { .. }) => {}
            Err(missing) => output::warn([format!("{} is left out: {missing}", shown(&origin.name()))]),
        }
    }
    ensure!(
        !items.is_empty(),
        "the samples of {} hit no binary that has a build id and is here",
        recording.display()
    );
    // It may hold the kernel's addresses, and programs that others may not read.
    rustix::process::umask(rustix::fs::Mode::RWXG | rustix::fs::Mode::RWXO);
    output::to_path(&path, |out| pack(&items, out))?;
    let (count, name) = (items.len(), path.display());
    output::warn([format!(
        "wrote {count} files to {name}; copy it with the recording, and run `ferf archive --unpack`"
    )]);
    Ok(())
}

fn pack(items: &[Item], out: &mut dyn Write) -> io::Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let header = |kind, size| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(now);
        header
    };
    let (mut archive, mut links) =
        (tar::Builder::new(BzEncoder::new(out, Compression::fast())), HashSet::new());
    for item in items {
        archive.append_data(&mut header(EntryType::Regular, item.size()), item.slot.path(), item.reader())?;
        let (link, target) = item.slot.link();
        if links.insert(link.clone()) {
            archive.append_link(&mut header(EntryType::Symlink, 0), link, target)?;
        }
    }
    archive.into_inner()?.finish().map(drop)
}

fn only_archive() -> anyhow::Result<PathBuf> {
    let names = fs::read_dir(".")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    match &names.filter(|name| name.starts_with("perf") && name.ends_with(SUFFIX)).collect::<Vec<_>>()[..] {
        [only] => Ok(only.into()),
        all => bail!("{} files here are named perf*{SUFFIX}; name the one to unpack", all.len()),
    }
}

/// Takes only the contents of files from the archive. The cache makes its own folders and links.
fn unpack(path: &Path, cache: &Cache) -> anyhow::Result<usize> {
    let damaged = "it is damaged, or is not a tar file compressed with bzip2; copy or make it again";
    let mut archive = tar::Archive::new(MultiBzDecoder::new(BufReader::new(File::open(path)?)));
    let mut count = 0;
    for entry in archive.entries().context(damaged)? {
        let mut entry = entry.context(damaged)?;
        let (name, target) = (entry.path()?.into_owned(), entry.link_name()?);
        let link_stays_inside = target.is_none_or(|target| match entry.header().entry_type() {
            EntryType::Symlink => {
                name.starts_with(".build-id") && target.strip_prefix("../..").is_ok_and(stays_inside)
            }
            _ => stays_inside(&target),
        });
        ensure!(stays_inside(&name) && link_stays_inside, "{} leads out of the build-id cache", shown(&name));
        if let Some(slot) = Slot::parse(&name).filter(|_| entry.header().entry_type().is_file()) {
            let stored = cache.store(&slot, entry.size(), entry.by_ref(), Tenure::Lasting);
            stored.with_context(|| format!("cannot put {} in {}", shown(&name), cache.root().display()))?;
            count += 1;
        }
    }
    ensure!(
        count > 0,
        "it holds no binaries; if `perf archive --all` made it, take perf.symbols{SUFFIX} out of it with tar"
    );
    Ok(count)
}

fn stays_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
