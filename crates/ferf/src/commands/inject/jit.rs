//! The stage that writes each function of a jitdump as a library, and maps it from the moment of its load.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_abi::{Chunk, CpuMode, Description, Record, RecordType, SampleId, Sideband, Source, printable};
use ferf_binaries::{GeneratedElf, GeneratedFunction, Missing};

use super::dumps::{Dumped, Dumps};
use super::stage::Stage;
use crate::output;

const PROT_READ_EXEC: u32 = 5;
const PROT_EXEC: u32 = 4;
const MAP_PRIVATE: u32 = 2;

pub struct Jit {
    description: Description,
    dumps: Dumps,
    /// Where the files go of a dump that is not on the disk.
    spare_folder: PathBuf,
    /// MMAP2 records by time. `None` until the whole recording has been seen.
    mappings: Option<VecDeque<(u64, Vec<u8>)>>,
    /// The newest time so far.
    newest: u64,
}

/// A function's file.
struct Library {
    path: PathBuf,
    build_id: Vec<u8>,
    mapped_size: u64,
}

impl Jit {
    /// A source that can be read twice is searched for dumps first, so that its rounds can be kept.
    pub fn new(source: &dyn Source, spare_folder: PathBuf) -> anyhow::Result<Self> {
        let description = source.description().clone();
        let dumps = Dumps::new(&description);
        let mut this = Self { description, dumps, spare_folder, mappings: None, newest: 0 };
        if let Some(mut again) = source.reopen() {
            let mut chunk = Chunk::default();
            while again.fill(&mut chunk) == Ok(true) {
                chunk.records(this.description.order).for_each(|(_, record)| this.dumps.note(&record));
            }
            this.mappings = Some(this.write_libraries()?);
        }
        Ok(this)
    }

    fn write_libraries(&mut self) -> anyhow::Result<VecDeque<(u64, Vec<u8>)>> {
        let (mut mappings, mut uses) = (Vec::new(), HashMap::new());
        for Dumped { pid, folder, events } in self.dumps.read()? {
            let folder = folder.as_ref().unwrap_or(&self.spare_folder);
            let (mut by_index, mut left_out) = (HashMap::new(), Vec::new());
            for event in events.iter().filter(|event| event.function.size != 0) {
                if event.moved_from.is_none() {
                    let path = free_name(folder, pid, event.index, &mut uses);
                    let library = write_library(&event.function, path)?;
                    by_index.insert(event.index, library.inspect_err(|&why| left_out.push(why)).ok());
                }
                if let Some(Some(library)) = by_index.get(&event.index) {
                    mappings.push((event.time, self.mapping(pid, event.time, event.address, library)));
                }
            }
            let count = left_out.len();
            output::warn(
                left_out.pop().map(|why| format!("warning: {count} functions of {pid} are left out: {why}")),
            );
        }
        mappings.sort_by_key(|(time, _)| *time);
        Ok(mappings.into())
    }

    fn mapping(&self, pid: i32, time: u64, start: u64, library: &Library) -> Vec<u8> {
        let mmap = Mmap {
            mode: CpuMode::User,
            pid,
            tid: pid,
            start,
            len: library.mapped_size,
            pgoff: GeneratedElf::CODE_OFFSET,
            identity: FileIdentity::BuildId(&library.build_id),
            prot: PROT_READ_EXEC,
            flags: MAP_PRIVATE,
            is_code: true,
            path: library.path.as_os_str().as_bytes(),
        };
        let mut record = Vec::new();
        if let Some(event) = self.description.events.first() {
            let id = event.ids.first().copied().unwrap_or(0);
            let trailer = SampleId { pid, tid: pid, time, id, stream_id: id, cpu: 0 };
            // A path that could be opened fits.
            let _ = Sideband::Mmap(mmap).write(&trailer, &event.attr, self.description.order, &mut record);
        }
        record
    }

    /// A runtime that changes the protection of its code causes mappings that would hide the libraries.
    fn hides_libraries(&self, record: &Record<'_>, time: u64) -> bool {
        matches!(Sideband::parse(record), Ok(Some(Sideband::Mmap(mmap)))
            if mmap.is_anonymous() && mmap.prot & PROT_EXEC != 0 && self.dumps.began_before(mmap.pid, time))
    }
}

impl Stage for Jit {
    fn pass(&mut self, record: &Record<'_>, out: &mut Vec<u8>) -> anyhow::Result<()> {
        let time = self.description.events.time(record);
        self.newest = self.newest.max(time);
        match &mut self.mappings {
            // The mappings will come last, which no round may rule out.
            None if record.kind == RecordType::FINISHED_ROUND => return Ok(()),
            None => self.dumps.note(record),
            Some(mappings) => {
                while let Some((_, mapping)) = mappings.pop_front_if(|(time, _)| *time <= self.newest) {
                    out.extend(mapping);
                }
            }
        }
        if !self.hides_libraries(record, time) {
            out.extend_from_slice(record.bytes);
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> anyhow::Result<()> {
        let mappings = self.mappings.take().map_or_else(|| self.write_libraries(), Ok)?;
        out.extend(mappings.into_iter().flat_map(|(_, mapping)| mapping));
        Ok(())
    }
}

/// perf's name for the file, with a further number if a pid or an index has been used before.
fn free_name(folder: &Path, pid: i32, index: u64, uses: &mut HashMap<(i32, u64), u32>) -> PathBuf {
    folder.join(match *uses.entry((pid, index)).and_modify(|uses| *uses += 1).or_insert(1) {
        1 => format!("jitted-{pid}-{index}.so"),
        again => format!("jitted-{pid}-{index}-{again}.so"),
    })
}

/// The inner error is why this one function can have no file.
fn write_library(function: &GeneratedFunction, path: PathBuf) -> anyhow::Result<Result<Library, Missing>> {
    let elf = match function.to_shared_elf() {
        Ok(elf) => elf,
        Err(missing) => return Ok(Err(missing)),
    };
    // Anyone may have put a link there.
    let create = || OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
    let file = create().or_else(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => fs::remove_file(&path).and_then(|()| create()),
        _ => Err(error),
    });
    let cannot_write = || format!("cannot write {}", printable(path.as_os_str().as_bytes()));
    file.and_then(|mut file| file.write_all(&elf.bytes)).with_context(cannot_write)?;
    let has_tables =
        function.body().is_ok_and(|body| body.unwind.as_ref().is_some_and(|unwind| unwind.is_mapped));
    let mapped_size = if has_tables { elf.loaded_size } else { function.size };
    Ok(Ok(Library { path, build_id: elf.build_id.into(), mapped_size }))
}
