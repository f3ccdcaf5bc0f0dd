//! Looks at each mapping while its process may still be there, and says what identifies it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use ferf_abi::CpuMode;
use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_binaries::{Binary, ContainedMap, HeldFiles, Inode, LiveMapping, Origin};

use super::filler::Job;

/// A runtime maps code thousands of times a second, and its pid is not used again this soon.
const PROCESS_LASTS: Duration = Duration::from_secs(1);
/// Processes that are remembered, before those not seen lately are forgotten.
const MOST_PROCESSES: usize = 4096;

pub struct Watcher {
    held: Arc<HeldFiles>,
    jobs: Option<Sender<Job>>,
    vdso: Option<Vec<u8>>,
    /// For each process that generates code: when it was looked at, and the id of its map if that is contained.
    runtimes: HashMap<i32, (Instant, Option<Vec<u8>>)>,
}

impl Watcher {
    pub fn new(held: Arc<HeldFiles>, jobs: Option<Sender<Job>>) -> Self {
        Self { held, jobs, vdso: None, runtimes: HashMap::new() }
    }

    /// The id that the recording should give a mapping of code.
    pub fn see(&mut self, mmap: &Mmap<'_>) -> Option<Vec<u8>> {
        match mmap.path {
            _ if mmap.mode != CpuMode::User => None,
            _ if mmap.is_anonymous() => self.generated_code(mmap.pid),
            // A 32-bit process under a 64-bit recorder has another vDSO, and only low addresses.
            b"[vdso]" if cfg!(target_pointer_width = "64") && mmap.start >> 32 != 0 => {
                self.vdso = self.vdso.take().or_else(own_vdso);
                self.vdso.clone()
            }
            [b'/', ..] => self.file(mmap),
            _ => None,
        }
    }

    fn file(&self, mmap: &Mmap<'_>) -> Option<Vec<u8>> {
        let (build_id, inode) = match mmap.identity {
            FileIdentity::BuildId(id) => (Some(id), None),
            FileIdentity::Inode { major, minor, inode: number, generation } => {
                (None, Some(Inode { major, minor, number, generation }))
            }
            FileIdentity::None => return None,
        };
        let (addresses, path) = (mmap.start..mmap.start + mmap.len, OsStr::from_bytes(mmap.path).as_ref());
        self.held.hold(&LiveMapping { pid: mmap.pid, addresses, path, build_id, inode })
    }

    fn generated_code(&mut self, pid: i32) -> Option<Vec<u8>> {
        let known = self.runtimes.get(&pid);
        if let Some((_, id)) = known.filter(|(seen, _)| seen.elapsed() < PROCESS_LASTS) {
            return id.clone();
        }
        let (map, earlier) = (ContainedMap::of(pid as u32), known.and_then(|(_, id)| id.clone()));
        let has_gone = || !std::fs::exists(format!("/proc/{pid}/root")).unwrap_or(false);
        let id = map.as_ref().map(|map| map.id().to_vec()).or_else(|| earlier.clone().filter(|_| has_gone()));
        if let Some((jobs, map)) = self.jobs.as_ref().zip(map).filter(|_| id != earlier) {
            let _ = jobs.send(Job::Follow(map));
        }
        if self.runtimes.len() >= MOST_PROCESSES {
            self.runtimes.retain(|_, (seen, _)| seen.elapsed() < PROCESS_LASTS);
        }
        self.runtimes.insert(pid, (Instant::now(), id.clone()));
        id
    }
}

fn own_vdso() -> Option<Vec<u8>> {
    let vdso = Binary::new(Origin::Vdso { build_id: None, is_32_bit: false }, Arc::default());
    vdso.image().ok()?.build_id().map(<[u8]>::to_vec)
}
