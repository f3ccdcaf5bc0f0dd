//! Which samples the user wants to see.

use std::ops::RangeInclusive;

use ferf_abi::Sample;

use crate::Task;

/// Lists of wanted values. An empty list wants everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Thread names.
    pub comms: Vec<String>,
    /// Process ids.
    pub pids: Vec<i32>,
    /// Thread ids.
    pub tids: Vec<i32>,
    /// Ids of threads that do not even count in totals, sorted.
    pub hidden_tids: Vec<i32>,
    /// CPU numbers.
    pub cpus: Vec<u32>,
    /// Sample times, in nanoseconds.
    pub times: Vec<RangeInclusive<u64>>,
    /// Paths or file names of binaries.
    pub dsos: Vec<String>,
    /// Function names.
    pub symbols: Vec<String>,
}

#[inline]
fn wants<T>(list: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

impl Filter {
    /// Whether a sample is in the wanted times and CPUs. As in perf, the others do not even count in totals.
    #[inline]
    pub(crate) fn selects(&self, sample: &Sample<'_>) -> bool {
        self.wants_place(sample.cpu, sample.time) && self.hidden_tids.binary_search(&sample.tid).is_err()
    }

    /// Whether this CPU is wanted at this time, which is 0 if it is unknown.
    #[inline]
    pub fn wants_place(&self, cpu: i32, time: u64) -> bool {
        self.wants_cpu(cpu) && wants(&self.times, |times| time == 0 || times.contains(&time))
    }

    /// Whether this CPU is wanted.
    #[inline]
    pub fn wants_cpu(&self, cpu: i32) -> bool {
        wants(&self.cpus, |&wanted| wanted as i32 == cpu)
    }

    /// Whether this thread is wanted.
    #[inline]
    pub fn wants_task(&self, task: &Task<'_>) -> bool {
        wants(&self.pids, |&pid| pid == task.pid)
            && wants(&self.tids, |&tid| tid == task.tid)
            && wants(&self.comms, |comm| *comm == task.comm())
    }

    /// Whether some code is unwanted.
    #[inline]
    pub fn limits_code(&self) -> bool {
        !(self.dsos.is_empty() && self.symbols.is_empty())
    }

    /// Whether the code is wanted, given the names that its binary goes by and that of its function.
    pub fn wants_code(&self, dso_names: [&str; 2], symbol: Option<&str>) -> bool {
        self.wants_dso(dso_names) && wants(&self.symbols, |name| Some(name.as_str()) == symbol)
    }

    pub(crate) fn wants_dso(&self, names: [&str; 2]) -> bool {
        wants(&self.dsos, |dso| names.contains(&dso.as_str()))
    }
}
