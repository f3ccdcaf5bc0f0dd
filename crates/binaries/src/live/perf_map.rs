//! The perf map of a process that has its own `/tmp`, or its own idea of its pid.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::cache::{Item, Member, Slot};
use crate::mapping::open_regular;

/// A perf map that is not at `/tmp/perf-PID.map` here. It need not have been written yet.
pub struct ContainedMap {
    pid: u32,
    id: Vec<u8>,
    /// The process's `/tmp`, which stays readable through this after its namespace has gone.
    folder: File,
    own_pid: u32,
    user: u32,
    file: Option<File>,
    size_read: u64,
}

impl ContainedMap {
    /// `None` if the process has gone, or keeps its map where it is looked for anyway.
    pub fn of(pid: u32) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let last_number = |key: &str| {
            status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().last()?.parse().ok()
        };
        let own_pid = last_number("NSpid:").unwrap_or(pid);
        let folder = open_place(format!("/proc/{pid}/root/tmp").as_ref())?;
        let theirs = folder.metadata().ok().filter(fs::Metadata::is_dir)?;
        let is_ours =
            fs::metadata("/tmp").is_ok_and(|ours| (ours.dev(), ours.ino()) == (theirs.dev(), theirs.ino()));
        if is_ours && own_pid == pid {
            return None;
        }
        Some(Self {
            pid,
            id: process_id(pid)?,
            folder,
            own_pid,
            user: last_number("Uid:")?,
            file: None,
            size_read: 0,
        })
    }

    /// What stands for a build id: it tells the process from every other, on any machine.
    pub fn id(&self) -> &[u8] {
        &self.id
    }

    /// Whether the process is still there.
    pub fn is_running(&self) -> bool {
        process_id(self.pid).is_some_and(|id| id == self.id)
    }

    /// The map, if it has changed since it was last taken.
    pub fn take_changed(&mut self) -> Option<Item> {
        let text = self.read_changed()?;
        let name = format!("/tmp/perf-{}.map", self.pid);
        Some(Item::text(Slot::new(name.as_ref(), &self.id, Member::PerfMap), text))
    }

    /// The map's whole lines.
    pub(crate) fn read_changed(&mut self) -> Option<Vec<u8>> {
        // Some runtimes write a new file each time that they are asked for their map.
        self.file = self.open().or(self.file.take());
        let mut file = self.file.as_ref()?;
        let size = Some(file.metadata().ok()?.len()).filter(|&size| size != self.size_read)?;
        let mut text = Vec::new();
        file.rewind()
            .and_then(|()| file.take(size.min(crate::perf_map::SIZE_LIMIT)).read_to_end(&mut text))
            .ok()?;
        text.truncate(memchr::memrchr(b'\n', &text)? + 1);
        self.size_read = size;
        Some(text)
    }

    fn open(&self) -> Option<File> {
        let through = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());
        let place = open_place(format!("{}/perf-{}.map", through(&self.folder), self.own_pid).as_ref())?;
        place.metadata().ok().filter(|file| file.is_file() && [0, self.user].contains(&file.uid()))?;
        open_regular(through(&place).as_ref()).ok()
    }
}

/// Pins what is at a path without opening it. A container's symbolic link would lead to our files, not its own.
fn open_place(path: &Path) -> Option<File> {
    let flags = rustix::fs::OFlags::PATH | rustix::fs::OFlags::NOFOLLOW;
    File::options().read(true).custom_flags(flags.bits() as i32).open(path).ok()
}

fn process_id(pid: u32) -> Option<Vec<u8>> {
    /// Counted from the field after the name, which may itself hold spaces.
    const START_TIME: usize = 19;
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = str::from_utf8(&stat[memchr::memrchr(b')', &stat)? + 1..]).ok()?;
    let started: u64 = fields.split_whitespace().nth(START_TIME)?.parse().ok()?;
    let boot = zlib_rs::crc32::crc32(0, &fs::read("/proc/sys/kernel/random/boot_id").ok()?);
    Some([&b"fmap"[..], &boot.to_be_bytes(), &pid.to_be_bytes(), &started.to_be_bytes()].concat())
}
