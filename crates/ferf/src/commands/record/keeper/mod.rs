//! Makes a recording's names outlive its processes and their files.
//!
//! Each mapped file is taken hold of as soon as its mapping is read. Those that samples then hit are copied to
//! the build-id cache by a thread of their own. What runtimes write about their code goes into the recording.

mod filler;
mod hits;
mod runtimes;
mod watcher;

use std::sync::Arc;

use ferf_abi::{Event, EventSet};
use ferf_binaries::{HeldFiles, SearchOptions};
use ferf_capture::{MappingWatcher, Session};
use ferf_host::machine;

use self::filler::{Filler, Job};
use self::hits::Hits;
pub use self::runtimes::WithRuntimes;
use self::watcher::Watcher;
use super::Args;

pub struct Keeper {
    search: SearchOptions,
    /// `None` if nothing is to be cached.
    cache: Option<(Hits, Filler)>,
}

impl Keeper {
    /// Starts to watch the session's mappings. Nothing is read or written yet.
    pub fn new(args: &Args, session: &mut Session) -> anyhow::Result<Self> {
        let (keeper, watcher) = Self::with_watcher(!args.no_buildid, !args.no_buildid_cache)?;
        session.watch_mappings(watcher);
        Ok(keeper)
    }

    /// One whose watcher is to be shown each mapping of code.
    pub fn with_watcher(wants_ids: bool, caches: bool) -> anyhow::Result<(Self, MappingWatcher)> {
        let (held, [recorded_hostname, recorded_release, _]) =
            (Arc::<HeldFiles>::default(), machine::uname().map(Some));
        let search = SearchOptions {
            recorded_hostname,
            recorded_release,
            held: Some(held.clone()),
            ..SearchOptions::default()
        };
        let filler = (wants_ids && caches).then(|| Filler::start(&search)).transpose()?;
        let mut watcher = Watcher::new(held);
        let cache = filler.map(|filler| (Hits::new(EventSet::new(Vec::new()), false), filler));
        Ok((Self { search, cache }, Box::new(move |mmap| watcher.see(mmap).filter(|_| wants_ids))))
    }

    /// Sets the events by which the records given to [`Self::note`] are laid out, and whether binaries need a hit to be kept.
    pub fn expect(&mut self, events: &[Event], keeps_all: bool) {
        if let Some((hits, _)) = &mut self.cache {
            *hits = Hits::new(EventSet::new(events.to_vec()), keeps_all);
        }
    }

    /// Where an unwinder finds the mapped files.
    pub fn search(&self) -> SearchOptions {
        self.search.clone()
    }

    /// Has the binaries that these records hit copied.
    pub fn note(&mut self, records: &[u8]) {
        if let Some((hits, filler)) = &mut self.cache {
            hits.find(records, &mut |origin| filler.add(Job::Copy(origin)));
        }
    }

    /// Waits for the copies, and returns a warning if some could not be made.
    pub fn finish(self) -> Option<String> {
        self.cache?.1.finish()
    }
}
