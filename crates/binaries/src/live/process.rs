//! What `/proc` says of a process that may be a runtime, perhaps with its own pid and `/tmp`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::Missing;
use crate::jit::{open_place, open_trusted, through};

/// Fields of `/proc/PID/stat`, counted from the one after the name.
const THREADS: usize = 17;
const START_TIME: usize = 19;
/// The start time counts hundredths of a second.
const TICK: Duration = Duration::from_millis(10);

pub(crate) struct Process {
    pid: u32,
    own_pid: u32,
    pub user: u32,
    /// In ticks since the boot.
    started: u64,
    /// Its `/tmp`, which stays readable through this after its namespace has gone.
    folder: Option<File>,
}

/// What has become of a process.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fate {
    Running,
    Ended,
    /// It has ended, and another has its pid.
    Succeeded,
}

impl Process {
    /// `None` if it has gone.
    pub fn of(pid: u32) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let last_number = |key: &str| {
            status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().last()?.parse().ok()
        };
        Some(Self {
            pid,
            own_pid: last_number("NSpid:").unwrap_or(pid),
            user: last_number("Uid:")?,
            started: start_and_end(pid)?.0,
            folder: open_place(format!("/proc/{pid}/root/tmp").as_ref()).ok(),
        })
    }

    pub fn root(&self) -> PathBuf {
        format!("/proc/{}/root", self.pid).into()
    }

    /// What stands for a build id: it tells the process from every other, on any machine.
    pub fn id(&self) -> Option<Vec<u8>> {
        let boot = zlib_rs::crc32::crc32(0, &fs::read("/proc/sys/kernel/random/boot_id").ok()?);
        Some(
            [&b"fmap"[..], &boot.to_be_bytes(), &self.pid.to_be_bytes(), &self.started.to_be_bytes()]
                .concat(),
        )
    }

    pub fn fate(&self) -> Fate {
        match start_and_end(self.pid) {
            Some((started, _)) if started != self.started => Fate::Succeeded,
            Some((_, false)) => Fate::Running,
            _ => Fate::Ended,
        }
    }

    /// A time shortly before its start. A file that has not changed since is an earlier process's.
    pub fn birth(&self) -> Option<SystemTime> {
        let uptime = fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
        let age = Duration::try_from_secs_f64(uptime).ok()?.saturating_sub(TICK.mul_f64(self.started as f64));
        SystemTime::now().checked_sub(age + 5 * TICK)
    }

    /// Its perf map, by its own pid and in its own `/tmp` if that could be reached.
    pub fn open_map(&self) -> Result<File, Missing> {
        let folder = match &self.folder {
            Some(folder) => through(folder),
            None if self.own_pid == self.pid => "/tmp".into(),
            None => return Err(Missing::FileNotFound),
        };
        open_trusted(&folder.join(format!("perf-{}.map", self.own_pid)), Some(self.user))
    }
}

/// When a process started, and whether it only waits to be reaped.
fn start_and_end(pid: u32) -> Option<(u64, bool)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name may itself hold spaces.
    let fields = str::from_utf8(&stat[memchr::memrchr(b')', &stat)? + 1..]).ok()?;
    let fields: Vec<_> = fields.split_whitespace().collect();
    Some((fields.get(START_TIME)?.parse().ok()?, fields[0] == "Z" && fields[THREADS] == "1"))
}
