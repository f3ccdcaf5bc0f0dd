//! The records in which `stat record` keeps counts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferf_abi::{
    Attr, ByteOrder, Event, EventSet, Malformed, ReadFormat, Record, RecordType, SampleType, Writer,
};

use crate::{Counter, Place, Reading, Scope};

const UPDATE_UNIT: u64 = 0;
const UPDATE_SCALE: u64 = 1;
const UPDATE_CPUS: u64 = 3;
const CONFIG_SCOPE: u64 = 0;
const CONFIG_INTERVAL: u64 = 1;
const CONFIG_SCALE: u64 = 2;
const ANY_CPU: u16 = u16::MAX;
const NAME_BYTES: usize = 16;
/// The scopes that every perf numbers alike.
const SCOPES: [Scope; 4] = [Scope::Cpu, Scope::Whole, Scope::Socket, Scope::Die];

/// How counts were taken.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// Which places shared a row.
    pub scope: Scope,
    /// The length of an interval, if there are any.
    pub interval: Option<Duration>,
    /// Whether multiplexed counts were left as they are.
    pub is_unscaled: bool,
    /// The threads, with their names. There are none if whole CPUs were counted.
    pub threads: Vec<(i32, Vec<u8>)>,
}

/// Writes the records of one run. A counter's id is its index, from 1.
pub struct Encoder {
    setup: Setup,
    threads: BTreeMap<i32, u32>,
}

impl Encoder {
    /// The events of the recording, and the records that precede the counts. `None` if the threads are more
    /// than one record can list.
    pub fn start(setup: Setup, counters: &[Counter]) -> Option<(Self, Vec<Event>, Vec<u8>)> {
        let (mut events, mut out) = (Vec::new(), Vec::new());
        let cpus = if setup.threads.is_empty() { cpus_of(counters) } else { vec![ANY_CPU] };
        for (counter, id) in counters.iter().zip(1..) {
            let read_format = ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING;
            let attr = Attr { sample_type: SampleType::IDENTIFIER, read_format, ..counter.attr.clone() };
            let is_apart = counter.kind_of_core.is_some() || setup.scope == Scope::Cpu;
            let name = if is_apart { &counter.name } else { &counter.shared_name }.clone();
            events.push(Event { attr, name, ids: vec![id], group: None });
            if !counter.unit.is_empty() {
                put(&mut out, RecordType::EVENT_UPDATE, |w| {
                    _ = w.u64(UPDATE_UNIT).u64(id).text(counter.unit.as_bytes(), 8)
                })?;
            }
            let own = cpus_of(std::slice::from_ref(counter));
            if setup.threads.is_empty() && own != cpus {
                put(&mut out, RecordType::EVENT_UPDATE, |w| write_cpus(w.u64(UPDATE_CPUS).u64(id), &own))?;
            }
            if let Some(scale) = counter.scale {
                put(&mut out, RecordType::EVENT_UPDATE, |w| {
                    _ = w.u64(UPDATE_SCALE).u64(id).u64(scale.to_bits())
                })?;
            }
        }
        setup.write(&cpus, &mut out)?;
        let threads = setup.threads.iter().map(|(tid, _)| *tid).zip(0..).collect();
        Some((Self { setup, threads }, events, out))
    }

    /// The records of the totals at `time`.
    pub fn round(&self, totals: &[Counter], time: Duration) -> Vec<u8> {
        let mut out = Vec::new();
        for (counter, id) in totals.iter().zip(1..).filter(|(counter, _)| counter.refusal.is_none()) {
            let mut cells: BTreeMap<(i32, u32), Reading> = BTreeMap::new();
            for (place, reading) in &counter.readings {
                // A file has CPUs or threads, not both, so the first thread stands for the machine.
                let cell = cells.entry(match place {
                    Place::Cpu(cpu) if self.threads.is_empty() => (*cpu as i32, 0),
                    Place::Cpu(_) => (-1, 0),
                    Place::Thread(tid) => (-1, self.threads.get(tid).copied().unwrap_or(0)),
                });
                cell.and_modify(|sum| *sum = sum.plus(*reading)).or_insert(*reading);
            }
            for ((cpu, thread), Reading { value, enabled, running }) in cells {
                put(&mut out, RecordType::STAT, |w| {
                    _ = w.u64(id).i32(cpu).u32(thread).u64(value).u64(enabled).u64(running)
                });
            }
        }
        let is_final = self.setup.interval.is_none();
        put(&mut out, RecordType::STAT_ROUND, |w| _ = w.u64(is_final.into()).u64(time.as_nanos() as u64));
        out
    }
}

fn put(out: &mut Vec<u8>, kind: RecordType, fill: impl FnOnce(&mut Writer<'_>)) -> Option<()> {
    Record::write(out, ByteOrder::NATIVE, kind, 0, fill).then_some(())
}

fn cpus_of(counters: &[Counter]) -> Vec<u16> {
    let places = counters.iter().flat_map(|counter| counter.readings.keys());
    let cpus = places.filter_map(|place| if let Place::Cpu(cpu) = place { Some(*cpu as u16) } else { None });
    cpus.collect::<BTreeSet<_>>().into_iter().collect()
}

/// A map of CPUs, in the form of a list.
fn write_cpus(w: &mut Writer<'_>, cpus: &[u16]) {
    cpus.iter().fold(w.u16(0).u16(cpus.len() as u16), |w, &cpu| w.u16(cpu));
}

impl Setup {
    fn write(&self, cpus: &[u16], out: &mut Vec<u8>) -> Option<()> {
        let threads = if self.threads.is_empty() { &vec![(-1, Vec::new())] } else { &self.threads };
        put(out, RecordType::THREAD_MAP, |w| {
            w.u64(threads.len() as u64);
            for (tid, name) in threads {
                w.u64(i64::from(*tid) as u64).text(&name[..name.len().min(NAME_BYTES - 1)], NAME_BYTES);
            }
        })?;
        put(out, RecordType::CPU_MAP, |w| write_cpus(w, cpus))?;
        let scope = SCOPES.iter().position(|&scope| scope == self.scope).unwrap_or(1) as u64;
        let interval = self.interval.map_or(0, |interval| interval.as_millis() as u64);
        let terms =
            [(CONFIG_SCOPE, scope), (CONFIG_INTERVAL, interval), (CONFIG_SCALE, (!self.is_unscaled).into())];
        put(out, RecordType::STAT_CONFIG, |w| {
            _ = terms.iter().fold(w.u64(3), |w, &(tag, value)| w.u64(tag).u64(value))
        })
    }
}

/// Reads such records, from ferf or from perf.
pub struct Decoder {
    /// How the counts were taken.
    pub setup: Setup,
    events: EventSet,
    totals: Vec<Counter>,
    earlier: Vec<Counter>,
}

impl Decoder {
    /// For a recording with these events, from a machine that has or lacks several kinds of core.
    pub fn new(events: &EventSet, is_hybrid: bool) -> Self {
        let (mut repeats, mut origins) = (BTreeMap::new(), BTreeMap::new());
        let counter = |(index, event): (usize, &Event)| {
            let kind_of_core = event.kind_of_core().filter(|_| is_hybrid).map(String::from);
            let shared_name = if is_hybrid { event.shared_name() } else { event.name.clone() };
            // An event that was asked for twice is not its own copy.
            let repeat =
                repeats.entry((event.name.clone(), event.attr.kind.0, event.attr.config)).or_insert(0);
            *repeat += 1;
            Counter {
                name: event.name.clone(),
                origin: *origins.entry((shared_name.clone(), *repeat)).or_insert(index),
                shared_name,
                attr: event.attr.clone(),
                pmu: kind_of_core.clone(),
                kind_of_core,
                ..Counter::default()
            }
            .with_clock_unit()
        };
        let totals: Vec<_> = events.iter().enumerate().map(counter).collect();
        Self { setup: Setup::default(), events: events.clone(), earlier: totals.clone(), totals }
    }

    /// Takes in a record. At the end of a round, returns its time and what was counted in it.
    pub fn read(&mut self, record: &Record<'_>) -> Result<Option<(Duration, Vec<Counter>)>, Malformed> {
        let mut r = record.body();
        match record.kind {
            RecordType::EVENT_UPDATE => match (r.u64()?, self.counter(r.u64()?)) {
                (UPDATE_UNIT, Some(counter)) => {
                    counter.unit = String::from_utf8_lossy(r.trailing_text()).into()
                }
                (UPDATE_SCALE, Some(counter)) => counter.scale = Some(f64::from_bits(r.u64()?)),
                _ => {}
            },
            RecordType::THREAD_MAP => {
                let threads =
                    (0..r.u64()?).map(|_| Ok((r.u64()? as i32, r.text(NAME_BYTES as u64)?.to_vec())));
                self.setup.threads = threads.collect::<Result<_, _>>()?;
                self.setup.threads.retain(|(tid, _)| *tid >= 0);
            }
            RecordType::STAT_CONFIG => {
                for _ in 0..r.u64()? {
                    match (r.u64()?, r.u64()?) {
                        (CONFIG_SCOPE, scope) => {
                            self.setup.scope = SCOPES.get(scope as usize).copied().unwrap_or_default()
                        }
                        (CONFIG_INTERVAL, length) => {
                            self.setup.interval = (length > 0).then(|| Duration::from_millis(length))
                        }
                        (CONFIG_SCALE, is_scaled) => self.setup.is_unscaled = is_scaled == 0,
                        _ => {}
                    }
                }
            }
            RecordType::STAT => {
                let (id, cpu, thread) = (r.u64()?, r.i32()?, r.u32()?);
                let reading = Reading { value: r.u64()?, enabled: r.u64()?, running: r.u64()? };
                let place = match self.setup.threads.get(thread as usize) {
                    Some((tid, _)) if cpu < 0 || thread > 0 => Place::Thread(*tid),
                    _ => u32::try_from(cpu).map_or(Place::Thread(-1), Place::Cpu),
                };
                self.counter(id).map(|counter| counter.readings.insert(place, reading));
            }
            RecordType::STAT_ROUND => {
                let (_is_final, time) = (r.u64()?, r.u64()?);
                return Ok(Some((Duration::from_nanos(time), self.end_round(time))));
            }
            _ => {}
        }
        Ok(None)
    }

    fn counter(&mut self, id: u64) -> Option<&mut Counter> {
        self.totals.get_mut(self.events.index_of_id(id).filter(|_| id != 0)?)
    }

    fn end_round(&mut self, time: u64) -> Vec<Counter> {
        let first = self.totals.iter().find_map(|counter| counter.readings.keys().next().copied());
        let first = first.unwrap_or(Place::Thread(-1));
        // perf records this event on every CPU, or without an id.
        for counter in self.totals.iter_mut().filter(|counter| counter.name.contains("duration_time")) {
            counter.readings = [(first, Reading { value: time, enabled: time, running: time })].into();
        }
        let mut counters = self.totals.clone();
        for (counter, earlier) in counters.iter_mut().zip(&self.earlier) {
            counter.subtract(earlier);
            if counter.readings.is_empty() {
                counter.refusal = Some("the recording has no count of it".into());
                counter.readings.insert(first, Reading::default());
            }
        }
        self.earlier.clone_from(&self.totals);
        counters.sort_by_key(|counter| counter.origin);
        counters
    }
}
