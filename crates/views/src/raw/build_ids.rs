//! The build ids in a recording, as `buildid-list` prints them.

use std::collections::BTreeSet;
use std::io;

use ferf_abi::sideband::{BuildId, FileIdentity};
use ferf_abi::{Description, Record, RecordType, Sideband, printable};

const KERNEL: &[u8] = b"[kernel.kallsyms]";

/// Files and their build ids, in the order of their paths.
pub struct BuildIdList {
    /// A file whose id is not known has an empty one.
    files: BTreeSet<(String, Vec<u8>)>,
}

impl BuildIdList {
    /// Starts with the ids in the recording's header.
    pub fn new(description: &Description) -> Self {
        let mut list = Self { files: BTreeSet::new() };
        description.build_ids.iter().for_each(|file| list.add(&file.path, &file.id));
        list
    }

    /// Adds the file that a mapping or a HEADER_BUILD_ID record names.
    pub fn note(&mut self, record: &Record<'_>) {
        if let (RecordType::HEADER_BUILD_ID, Ok(file)) = (record.kind, BuildId::parse(record)) {
            self.add(&file.path, &file.id);
        } else if let Ok(Some(Sideband::Mmap(mmap))) = Sideband::parse(record) {
            // The kernel's mapping adds the name of its first symbol.
            let path = if mmap.path.starts_with(KERNEL) { KERNEL } else { mmap.path };
            self.add(path, if let FileIdentity::BuildId(id) = mmap.identity { id } else { &[] });
        }
    }

    fn add(&mut self, path: &[u8], id: &[u8]) {
        let id = if id.iter().all(|&byte| byte == 0) { &[] } else { id };
        self.files.insert((printable(path).into(), id.into()));
    }

    /// Keeps the files with these names: a path, or for a module, its name in brackets.
    pub fn retain(&mut self, names: &BTreeSet<String>) {
        let as_module = |path: &str| {
            let (module, _compression) = path.rsplit('/').next()?.split_once(".ko")?;
            Some(format!("[{}]", module.replace('-', "_")))
        };
        self.files.retain(|(path, _)| {
            names.contains(path) || as_module(path).is_some_and(|name| names.contains(&name))
        });
    }

    /// Writes a line for each file, with blanks for an id that is not known.
    pub fn write(&self, out: &mut dyn io::Write) -> io::Result<()> {
        let mut files = self.files.iter().peekable();
        while let Some((path, id)) = files.next() {
            if !id.is_empty() || files.peek().is_none_or(|(next, _)| next != path) {
                writeln!(out, "{:40} {path}", ferf_binaries::hex(id))?;
            }
        }
        Ok(())
    }
}
