//! Reads a running runtime's perf map and dumps as they grow.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use super::process::{Fate, Process};
use crate::LiveMapping;
use crate::jit::{SIZE_LIMIT, open_trusted};
use crate::perf_map::only_lines;
use crate::search::under;

/// So much of what was last read is read again, to notice a file that has been written anew.
const TAIL: usize = 256;

/// What has been added to a file.
pub struct Growth {
    /// Which of the process's dumps it is, from 0; `None` for its perf map, whose bytes are whole lines.
    pub dump: Option<u32>,
    /// Whether the file has been written anew, so that these are its first bytes.
    pub is_rewritten: bool,
    /// The new bytes.
    pub bytes: Vec<u8>,
}

struct Followed {
    file: File,
    read: u64,
    tail: Vec<u8>,
}

impl Followed {
    fn new(file: File) -> Self {
        Self { file, read: 0, tail: Vec::new() }
    }

    /// The new bytes up to where `whole` says that they end, and whether the old ones have gone.
    fn take(&mut self, whole: impl Fn(&[u8]) -> usize) -> (Vec<u8>, bool) {
        let mut found = vec![0; self.tail.len()];
        let is_rewritten = self.file.read_exact_at(&mut found, self.read - self.tail.len() as u64).is_err()
            || found != self.tail;
        if is_rewritten {
            (self.read, self.tail) = (0, Vec::new());
        }
        let mut bytes = Vec::new();
        // What an error leaves unread is tried again at the next look.
        let _ = (self.file.seek(SeekFrom::Start(self.read)))
            .and_then(|_| (&self.file).take(SIZE_LIMIT - self.read).read_to_end(&mut bytes));
        bytes.truncate(whole(&bytes));
        self.read += bytes.len() as u64;
        self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        (bytes, is_rewritten)
    }
}

/// A process that generates code, and need not have written anything about it yet.
pub struct LiveRuntime {
    pid: u32,
    /// `None` if it was gone before it was noticed.
    process: Option<Process>,
    birth: SystemTime,
    map: Option<Followed>,
    /// With their numbers.
    dumps: Vec<(u32, Followed)>,
    dump_count: u32,
}

impl LiveRuntime {
    /// Starts to follow a process. One that has already gone is taken to have started after `began`.
    pub fn new(pid: u32, began: SystemTime) -> Self {
        let process = Process::of(pid);
        let birth = process.as_ref().and_then(Process::birth).unwrap_or(began);
        Self { pid, process, birth, map: None, dumps: Vec::new(), dump_count: 0 }
    }

    /// Follows a dump that the process has mapped, and returns its number if it is new and can be trusted.
    pub fn add_dump(&mut self, mapping: &LiveMapping<'_>) -> Option<u32> {
        let (inode, user) = (mapping.inode?.number, self.process.as_ref().map(|process| process.user));
        let is_it = |file: &File| file.metadata().is_ok_and(|found| found.ino() == inode);
        if self.dumps.iter().any(|(_, dump)| is_it(&dump.file)) {
            return None;
        }
        let open = |path: &Path| open_trusted(path, user).ok().filter(is_it);
        let contained = self.process.as_ref().and_then(|process| open(&under(&process.root(), mapping.path)));
        self.dumps.push((self.dump_count, Followed::new(contained.or_else(|| open(mapping.path))?)));
        self.dump_count += 1;
        Some(self.dump_count - 1)
    }

    /// What its files have gained, and whether it has ended, so that they will gain no more.
    pub fn look(&mut self) -> (Vec<Growth>, bool) {
        let fate = self.process.as_ref().map_or(Fate::Ended, Process::fate);
        let mut growths = Vec::new();
        if fate == Fate::Succeeded {
            return (growths, true);
        }
        growths.extend(self.look_at_map(fate));
        for (number, dump) in &mut self.dumps {
            let (bytes, is_rewritten) = dump.take(<[u8]>::len);
            if is_rewritten {
                (*number, self.dump_count) = (self.dump_count, self.dump_count + 1);
            }
            growths.push(Growth { dump: Some(*number), is_rewritten, bytes });
        }
        growths.retain(|growth| !growth.bytes.is_empty());
        (growths, fate == Fate::Ended)
    }

    fn look_at_map(&mut self, fate: Fate) -> Option<Growth> {
        let opened = match &self.process {
            Some(process) => process.open_map(),
            None => open_trusted(format!("/tmp/perf-{}.map", self.pid).as_ref(), None),
        };
        // Some runtimes write a new file each time that they are asked for their map.
        match (opened, &mut self.map) {
            (Ok(file), Some(map)) => map.file = file,
            (Ok(file), None) => self.map = Some(Followed::new(file)),
            (Err(_), _) => {}
        }
        let map = self.map.as_mut()?;
        let (bytes, is_rewritten) = map.take(|text| match fate {
            Fate::Running => memchr::memrchr(b'\n', text).map_or(0, |newline| newline + 1),
            _ => text.len(),
        });
        // An earlier process's lines are passed over, since a runtime may append to them.
        let is_own =
            map.file.metadata().and_then(|found| found.modified()).is_ok_and(|time| time >= self.birth);
        is_own.then(|| Growth { dump: None, is_rewritten, bytes: only_lines(&bytes) })
    }
}
