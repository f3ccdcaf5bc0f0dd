//! What every kind of analysis can be told.

use std::num::NonZero;
use std::sync::Arc;

use ferf_binaries::SearchOptions;

use crate::Filter;

/// Past this, workers only queue behind the sequencer, and each one's tables cost memory.
const MAX_DEFAULT_THREADS: usize = 16;

/// Told what share of the input has been read, from 0 to 1.
pub type Progress = Arc<dyn Fn(f64) + Send + Sync>;

/// Gives a sample a number.
type Classifier = Arc<dyn Fn(&ferf_abi::Sample<'_>) -> u64 + Send + Sync>;

/// Settings that all analyses share.
#[derive(Clone, Default)]
pub struct Options {
    /// Where binaries and their symbols are looked for.
    pub search: SearchOptions,
    /// The number of workers; one for each CPU by default. Results do not depend on it.
    pub threads: Option<NonZero<usize>>,
    /// Keeps only this many of each stack's innermost frames.
    pub max_stack: Option<usize>,
    /// Which samples count.
    pub filter: Filter,
    /// Sorts samples into classes of the caller's own, for [`crate::Dimension::Class`].
    pub classify: Option<Classifier>,
    /// How to decode the recording's trace, if it is to be.
    pub tracer: Option<Arc<crate::Tracer>>,
    /// Called as the input is read.
    pub progress: Option<Progress>,
}

impl Options {
    /// The number of workers to start.
    pub fn workers(&self) -> usize {
        let cpus = || std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_DEFAULT_THREADS);
        self.threads.map_or_else(cpus, NonZero::get)
    }
}
