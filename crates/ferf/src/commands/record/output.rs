//! Where the records go: one file, a pipe, or a directory with a writing thread for each file.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::{fs, mem, panic};

use anyhow::{Context, bail};
use ferf_abi::bpf::Catalog;
use ferf_abi::{ByteOrder, RecordType, Records};
use ferf_perfdata::{Output, Writer};
use rustix::fs::{Access, access};

/// Batches that may wait for each writing thread.
const BACKLOG: usize = 4;

/// Chooses the form, and finds out now, touching nothing, whether it can be written later.
pub fn choose(path: &Path, is_directory: bool) -> anyhow::Result<Output<'_>> {
    if path == "-" {
        match () {
            () if is_directory => bail!("--threads writes a directory, which cannot go to standard output"),
            () if io::stdout().is_terminal() => bail!("-o - writes binary data; send it to a pipe or a file"),
            () => return Ok(Output::Stdout),
        }
    }
    let is_full_folder = fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
    if is_full_folder && !path.join("data").is_file() {
        bail!("{} is a folder, and not a recording; name a file with -o", path.display());
    }
    let is_opened_in_place = path.starts_with("/dev") && path.is_symlink()
        || fs::metadata(path).is_ok_and(|existing| !existing.is_file() && !existing.is_dir());
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
    access(if is_opened_in_place { path } else { folder }, Access::WRITE_OK)
        .map_err(io::Error::from)
        .with_context(|| format!("cannot write {} (choose another place with -o)", path.display()))?;
    Ok(if is_directory { Output::Directory(path) } else { Output::File(path) })
}

struct Lane {
    batches: SyncSender<Vec<u8>>,
    thread: JoinHandle<io::Result<()>>,
}

impl Lane {
    fn finish(self) -> io::Result<()> {
        drop(self.batches);
        self.thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}

/// A recording that is being written.
pub struct Recording {
    writer: Writer,
    /// The threads of a directory, the next to be fed first.
    lanes: Vec<Lane>,
}

impl Recording {
    /// `files` is the number of `data.N` files: none, unless the writer has a directory.
    pub fn new(mut writer: Writer, files: usize) -> io::Result<Self> {
        let lane = |_| {
            let (mut file, (batches, waiting)) = (writer.add_file()?, mpsc::sync_channel::<Vec<u8>>(BACKLOG));
            let write = move || waiting.iter().try_for_each(|batch| file.write(&batch));
            Ok(Lane { batches, thread: thread::Builder::new().name("ferf-write".into()).spawn(write)? })
        };
        Ok(Self { lanes: (0..files).map(lane).collect::<io::Result<_>>()?, writer })
    }

    /// Appends whole records. A directory keeps side-band in its main file, and has no rounds, since its
    /// files may be read in any order.
    pub fn write(&mut self, records: &[u8]) -> io::Result<()> {
        if self.lanes.is_empty() {
            return self.writer.write(records);
        }
        let (mut samples, mut sideband) = (Vec::with_capacity(records.len()), Vec::new());
        for (_, record) in Records::new(records, ByteOrder::NATIVE) {
            match record.kind {
                RecordType::SAMPLE => samples.extend_from_slice(record.bytes),
                RecordType::FINISHED_ROUND => {}
                _ => sideband.extend_from_slice(record.bytes),
            }
        }
        self.writer.write(&sideband)?;
        if !samples.is_empty() && self.lanes[0].batches.send(samples).is_err() {
            return self.lanes.swap_remove(0).finish();
        }
        self.lanes.rotate_left(1);
        Ok(())
    }

    /// Appends an AUXTRACE record and its piece of trace.
    pub fn write_trace(&mut self, record: &[u8], trace: &[u8]) -> io::Result<()> {
        self.writer.write_trace(record, trace)
    }

    /// What has been written so far to the recording at `path`.
    pub fn size(&self, path: &Path) -> u64 {
        if self.lanes.is_empty() { self.writer.size() } else { folder_size(path) }
    }

    /// Completes the recording at `path`, and returns its size.
    pub fn finish(mut self, path: &Path, sample_times: Option<(u64, u64)>, bpf: &Catalog) -> io::Result<u64> {
        let is_folder = !self.lanes.is_empty();
        let written = mem::take(&mut self.lanes).into_iter().map(Lane::finish).fold(Ok(()), Result::and);
        self.writer.features_mut().sample_times = sample_times;
        self.writer.features_mut().set_bpf(bpf, ByteOrder::NATIVE);
        let size = self.writer.finish();
        written.and(size).map(|size| if is_folder { folder_size(path) } else { size })
    }
}

fn folder_size(path: &Path) -> u64 {
    let entries = path.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|file| file.len()).sum()
}
