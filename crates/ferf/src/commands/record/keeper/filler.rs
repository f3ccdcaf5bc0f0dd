//! The thread that copies binaries to the build-id cache.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{env, panic};

use anyhow::{Context, ensure};
use ferf_abi::printable;
use ferf_binaries::{Binary, Cache, Item, Origin, SearchOptions, Tenure};

const LIMIT_VARIABLE: &str = "FERF_CACHE_MIB";
const DEFAULT_LIMIT_MIB: u64 = 2048;
/// How often the cache is trimmed.
const PAUSE: Duration = Duration::from_millis(200);
/// Listing the kernel's symbols takes tens of milliseconds. A recording briefer than the first of these goes
/// without them, and they wait for its end unless it outlasts the second, so that the program is not slowed.
const KERNEL_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(10)];

pub enum Job {
    Copy(Origin),
    Finish,
}

pub struct Filler {
    jobs: Sender<Job>,
    thread: Option<JoinHandle<Option<String>>>,
}

impl Filler {
    pub fn start(search: &SearchOptions) -> anyhow::Result<Self> {
        let mebibytes = env::var_os(LIMIT_VARIABLE).filter(|text| !text.is_empty()).map(|text| {
            let number = text.to_str().and_then(|text| text.parse::<u64>().ok());
            number.with_context(|| {
                format!("{LIMIT_VARIABLE} is {text:?}; set it to a number of MiB, such as 500")
            })
        });
        let limit = mebibytes.transpose()?.unwrap_or(DEFAULT_LIMIT_MIB).saturating_mul(1 << 20);
        let (search, (jobs, waiting)) = (Arc::new(search.clone()), mpsc::channel());
        let work = move || {
            let cache = Cache::of(&search).filter(Cache::is_own);
            Work { cache, search, limit, has_added: false, warning: None }.run(&waiting)
        };
        Ok(Self { jobs, thread: Some(thread::Builder::new().name("ferf-cache".into()).spawn(work)?) })
    }

    pub fn add(&self, job: Job) {
        let _ = self.jobs.send(job);
    }

    pub fn finish(&mut self) -> Option<String> {
        self.add(Job::Finish);
        self.thread.take()?.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}

/// A recording that ends in an error, as on a full disk, still needs its binaries.
impl Drop for Filler {
    fn drop(&mut self) {
        self.finish();
    }
}

struct Work {
    cache: Option<Cache>,
    search: Arc<SearchOptions>,
    limit: u64,
    has_added: bool,
    /// About the first copy that was needed and could not be made.
    warning: Option<String>,
}

impl Work {
    fn run(mut self, jobs: &Receiver<Job>) -> Option<String> {
        let (mut kernel, start, mut next_look) = (None, Instant::now(), Instant::now() + PAUSE);
        loop {
            let job = if kernel.is_none() && !self.has_added {
                jobs.recv().map_err(RecvTimeoutError::from)
            } else {
                jobs.recv_timeout(next_look.saturating_duration_since(Instant::now()))
            };
            let is_last = matches!(job, Ok(Job::Finish) | Err(RecvTimeoutError::Disconnected));
            match job {
                Ok(Job::Copy(origin @ Origin::Kernel { .. })) => kernel = Some(origin),
                Ok(Job::Copy(origin)) => self.copy(origin),
                _ => {}
            }
            if next_look <= Instant::now() || is_last {
                next_look = Instant::now() + PAUSE;
                let delay = KERNEL_DELAYS[usize::from(!is_last)];
                kernel.take_if(|_| start.elapsed() >= delay).into_iter().for_each(|kernel| self.copy(kernel));
                if let (Some(cache), true) = (&self.cache, std::mem::take(&mut self.has_added)) {
                    // What cannot be evicted now is tried again after the next copy.
                    let _ = cache.trim(self.limit);
                }
            }
            if is_last {
                return self.warning;
            }
        }
    }

    fn copy(&mut self, origin: Origin) {
        let cached = self.cache.as_ref().zip(origin.build_id());
        if cached.is_some_and(|(cache, id)| cache.has(id, origin.member())) {
            return;
        }
        let is_elsewhere = || Binary::new(origin.clone(), Arc::default()).image().is_err();
        let is_file = matches!(origin, Origin::File { .. });
        if self.cache.is_none() && !is_file {
            return;
        }
        let items = Binary::new(origin.clone(), self.search.clone()).items().unwrap_or_default();
        for item in items.iter().filter(|item| !item.is_packaged_debug_file()) {
            self.store(item, || (is_file && is_elsewhere()).then(|| origin.name()));
        }
    }

    /// A failure is worth a warning only if the item is `needed`: a report could not name it otherwise.
    fn store(&mut self, item: &Item, needed: impl FnOnce() -> Option<PathBuf>) {
        let store = || {
            let cache = self.cache.as_ref().context("there is none that belongs to this user")?;
            ensure!(item.size() <= self.limit, "it is larger than {LIMIT_VARIABLE} allows");
            Ok(cache.store(&item.slot, item.size(), item.reader(), Tenure::Evictable)?)
        };
        match store() {
            Ok(()) => self.has_added = true,
            Err(error) if self.warning.is_none() => {
                self.warning = needed().map(|name| {
                    let name = printable(name.as_os_str().as_bytes());
                    format!(
                        "reports will lack the names in {name}, which could not go to the build-id cache: \
                         {error}; set PERF_BUILDID_DIR to a folder of yours with room"
                    )
                });
            }
            Err(_) => {}
        }
    }
}
