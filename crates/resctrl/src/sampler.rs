//! The thread that turns a monitor's readings into records.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, panic};

use ferf_host::{clock_now, cpu_list};

use crate::stored::{Entry, Reading};
use crate::{Gap, Monitor, Value};

/// Reads at each interval. Dropping it ends the thread, and closes the monitor.
pub struct Sampler {
    stop: Sender<()>,
    thread: Option<JoinHandle<Vec<String>>>,
}

impl Sampler {
    /// Begins the first interval. `sink` gets the records of each, with times from the clock of this id.
    pub fn start(
        mut monitor: Monitor,
        interval: Duration,
        clock: i32,
        mut sink: impl FnMut(Vec<u8>) + Send + 'static,
    ) -> io::Result<Self> {
        let mut readings = blank_readings(&monitor);
        let now = move || clock_now(clock).map_or(0, |(time, _)| time);
        monitor.start();
        let ((stop, stopped), mut begin, mut tick) = (mpsc::channel(), now(), Instant::now() + interval);
        let run = move || {
            let mut is_last = false;
            while !is_last {
                let left = tick.saturating_duration_since(Instant::now()).min(Monitor::TENDING);
                is_last = stopped.recv_timeout(left) != Err(RecvTimeoutError::Timeout);
                if is_last || tick <= Instant::now() {
                    let (values, end) = (monitor.read().values, now());
                    sink(records(&mut readings, [begin, end], values));
                    // A late reading does not make the next interval a short one.
                    (begin, tick) = (end, (tick + interval).max(Instant::now() + interval / 2));
                }
                monitor.tend();
            }
            monitor.close()
        };
        Ok(Self { stop, thread: Some(thread::Builder::new().name("ferf-resctrl".into()).spawn(run)?) })
    }

    /// Ends the last interval, and returns what [`Monitor::close`] does.
    pub fn finish(&mut self) -> Vec<String> {
        let _ = self.stop.send(());
        let ending = self.thread.take().map(JoinHandle::join).transpose();
        ending.unwrap_or_else(|panic| panic::resume_unwind(panic)).unwrap_or_default()
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.finish();
    }
}

/// One for each target and domain, in the order of an interval's values.
fn blank_readings(monitor: &Monitor) -> Vec<Reading> {
    let (layout, cpus, mut readings) = (monitor.layout(), monitor.mount().cpus_of_domains(), Vec::new());
    for target in monitor.targets() {
        for columns in layout.columns.chunk_by(|one, next| one.domain == next.domain) {
            let entries = columns.iter().map(|column| &layout.events[column.event]).map(|event| Entry {
                event: event.name.clone(),
                unit: event.unit.into(),
                is_level: event.is_level,
                value: Err(Gap::NewGroup),
            });
            let place = columns[0].domain;
            let (domain, cpus) =
                (monitor.mount().domains[place].name.clone(), cpu_list::format(&cpus[place]));
            readings.push(Reading {
                begin: 0,
                end: 0,
                target: target.label(),
                domain,
                cpus,
                entries: entries.collect(),
            });
        }
    }
    readings
}

fn records(readings: &mut [Reading], times: [u64; 2], values: Vec<Vec<Value>>) -> Vec<u8> {
    let (mut values, mut out) = (values.into_iter().flatten(), Vec::new());
    for reading in readings {
        [reading.begin, reading.end] = times;
        reading.entries.iter_mut().zip(&mut values).for_each(|(entry, value)| entry.value = value);
        reading.write(&mut out);
    }
    out
}
