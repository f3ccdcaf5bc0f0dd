//! The times that no event counts: `duration_time`, `user_time` and `system_time`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferf_counts::{Counter, Place, Reading};
use ferf_events::tool_event;
use ferf_host::{Host, Usage};

use crate::target::stat_fields;

const CPU_TIMES: [&str; 2] = ["user_time", "system_time"];
/// procfs counts in hundredths of a second.
const TICK_NS: u64 = 10_000_000;

#[derive(Default)]
pub(super) struct Clocks {
    pub started: Option<Instant>,
    /// From the start to the last reading.
    pub elapsed: Duration,
    stopped: Option<Instant>,
    /// User and system time at the start.
    before: BTreeMap<Place, [u64; 2]>,
}

impl Clocks {
    /// Whether the event has a value for each thread or CPU.
    pub fn is_cpu_time(name: &str) -> bool {
        CPU_TIMES.contains(&name)
    }

    pub fn start(&mut self, host: &dyn Host, counters: &[Counter]) {
        self.before = cpu_times(host, counters);
        self.started = Some(Instant::now());
    }

    pub fn stop(&mut self) {
        self.stopped = Some(Instant::now());
    }

    /// Gives the counters of these events their totals. A command's `usage` is finer than procfs.
    pub fn read(&mut self, host: &dyn Host, counters: &mut [Counter], usage: Option<&Usage>) {
        let end = self.stopped.unwrap_or_else(Instant::now);
        self.elapsed = self.started.map_or(Duration::ZERO, |start| end.saturating_duration_since(start));
        let elapsed = self.elapsed.as_nanos() as u64;
        let now = if usage.is_some() { BTreeMap::new() } else { cpu_times(host, counters) };
        let exact = usage.map(|usage| [usage.user, usage.system].map(|time| time.as_nanos() as u64));
        for counter in counters {
            let Some(name) = tool_event(&counter.attr) else { continue };
            for (place, reading) in &mut counter.readings {
                let spent = |which: usize| {
                    let total = exact.or(now.get(place).copied())?[which];
                    Some(total.saturating_sub(self.before.get(place)?[which]))
                };
                let value = match CPU_TIMES.iter().position(|known| *known == name) {
                    Some(which) => spent(which),
                    None => Some(elapsed).filter(|_| name == "duration_time"),
                };
                *reading =
                    value.map_or(*reading, |value| Reading { value, enabled: elapsed, running: elapsed });
            }
        }
    }
}

/// Reads nothing unless a counter wants it.
fn cpu_times(host: &dyn Host, counters: &[Counter]) -> BTreeMap<Place, [u64; 2]> {
    let wanting = counters.iter().find(|counter| tool_event(&counter.attr).is_some_and(Clocks::is_cpu_time));
    let machine = std::cell::LazyCell::new(|| host.text("/proc/stat").unwrap_or_default());
    let times = |place: Place| {
        let (text, fields) = match place {
            Place::Thread(tid) => (stat_fields(host, tid)?, [11, 12]),
            Place::Cpu(cpu) => {
                let name = format!("cpu{cpu} ");
                (machine.lines().find_map(|line| line.strip_prefix(&name))?.into(), [0, 2])
            }
        };
        let [user, system] = fields.map(|field| text.split(' ').nth(field)?.parse::<u64>().ok());
        Some((place, [user?, system?].map(|ticks| ticks.saturating_mul(TICK_NS))))
    };
    wanting.into_iter().flat_map(|counter| counter.readings.keys().copied()).filter_map(times).collect()
}
