//! Readings as a recording holds them. docs/perf-data.md has the layout.
//!
//! They are records of the type HEADER_EVENT_TYPE, which perf has retired and skips. Each
//! stands alone, so any part of a recording that is kept can be read.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ferf_abi::{
    ByteOrder, Chunk, Damage, Description, Malformed, Reader, Record, RecordType, Source, printable,
};

use crate::{Gap, LOCAL, OCCUPANCY, TOTAL, Value};

const MAGIC: &[u8] = b"FERFRCTL";
const VERSION: u16 = 1;
/// perf 7.3 refuses a record of this type that is shorter than the one that it once wrote.
const SMALLEST_BODY: usize = 72;
/// What makes one reading busier than another; the later ones break ties.
pub(crate) const RANKED_BY: [&str; 3] = [TOTAL, LOCAL, OCCUPANCY];

/// One event's value in a [`Reading`].
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The event.
    pub event: String,
    /// Its unit, if it has one.
    pub unit: String,
    /// Whether the value is a level at the end of the interval, and not an amount during it.
    pub is_level: bool,
    /// The value.
    pub value: Value,
}

/// One target in one domain during one interval. Its names are printable.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// When the interval began, on the samples' clock.
    pub begin: u64,
    /// When it ended.
    pub end: u64,
    /// What was measured.
    pub target: String,
    /// Such as `L3_00`.
    pub domain: String,
    /// The domain's CPUs, as in `0-3,8`; empty if they are unknown.
    pub cpus: String,
    /// What was read.
    pub entries: Vec<Entry>,
}

impl Reading {
    /// A level as it is, and an amount for each second.
    pub fn rate(&self, entry: &Entry) -> Value {
        let nanoseconds = self.end.saturating_sub(self.begin);
        match entry.value? {
            level if entry.is_level => Ok(level),
            // The realtime clock can be set back.
            _ if nanoseconds == 0 => Err(Gap::Inconsistent),
            amount => Ok(amount * 1e9 / nanoseconds as f64),
        }
    }

    /// Larger for more bandwidth, and then for more occupancy. An unknown is below any number.
    pub fn busyness(&self) -> [Option<u64>; 3] {
        let known = |entry| self.rate(entry).ok().map(|rate| rate as u64);
        RANKED_BY.map(|name| self.entries.iter().find(|entry| entry.event == name).and_then(known))
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let mut body = Vec::with_capacity(256);
        let mut w = ferf_abi::Writer::new(&mut body, ByteOrder::NATIVE);
        let text =
            |w: &mut ferf_abi::Writer<'_>, text: &str| _ = w.u16(text.len() as u16).bytes(text.as_bytes());
        w.bytes(MAGIC).u16(VERSION).u16(self.entries.len() as u16).u32(0).u64(self.begin).u64(self.end);
        [&self.target, &self.domain, &self.cpus].into_iter().for_each(|name| text(&mut w, name));
        for Entry { event, unit, is_level, value } in &self.entries {
            w.u64(value.unwrap_or(0.0).to_bits())
                .bytes(&[(*is_level).into(), value.err().map_or(0, |gap| gap as u8)]);
            [event, unit].into_iter().for_each(|name| text(&mut w, name));
        }
        body.resize(body.len().max(SMALLEST_BODY), 0);
        // The longest list of 8192 CPUs takes less than half a record.
        let _ =
            Record::write(out, ByteOrder::NATIVE, RecordType::HEADER_EVENT_TYPE, 0, |w| _ = w.bytes(&body));
    }

    /// Reads what follows the version.
    fn parse(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let text =
            |r: &mut Reader<'_>| r.u16().and_then(|size| r.bytes(size.into())).map(|it| printable(it).into());
        let (count, _, begin, end) = (r.u16()?, r.u32()?, r.u64()?, r.u64()?);
        let (target, domain, cpus) = (text(r)?, text(r)?, text(r)?);
        let entry = |_| {
            let (number, flags) = (f64::from_bits(r.u64()?), r.bytes(2)?);
            let value =
                if flags[1] == 0 && number.is_finite() { Ok(number) } else { Err(Gap::numbered(flags[1])) };
            Ok(Entry { event: text(r)?, unit: text(r)?, is_level: flags[0] != 0, value })
        };
        Ok(Self {
            begin,
            end,
            target,
            domain,
            cpus,
            entries: (0..count).map(entry).collect::<Result<_, _>>()?,
        })
    }
}

/// The readings of a recording.
#[derive(Debug, Default)]
pub struct Readings {
    /// In the order in which they were made.
    pub all: Vec<Reading>,
    /// How many were damaged, or of a later version.
    pub unreadable: u64,
}

/// One event of one target in one domain, over time.
#[derive(Debug)]
pub struct Series {
    /// Such as `mbm_total_bytes L3_00 (command)`.
    pub name: String,
    /// Such as `bytes` or `bytes/s`.
    pub unit: String,
    /// Whether each value is that at the end of its interval, and not a rate during it.
    pub is_level: bool,
    /// Each interval's beginning, end and value.
    pub points: Vec<(u64, u64, Value)>,
}

impl Readings {
    /// Reads a source to its end, or to where it is damaged.
    pub fn of(source: &mut dyn Source) -> Self {
        let (mut tap, mut chunk) = (Tap { source, readings: Self::default() }, Chunk::default());
        while tap.fill(&mut chunk) == Ok(true) {}
        tap.readings
    }

    /// Keeps those that overlap one of these times, or all if there is none.
    pub fn keep_during(&mut self, times: &[RangeInclusive<u64>]) {
        self.all.retain(|reading| {
            times.is_empty()
                || times.iter().any(|times| *times.start() < reading.end && reading.begin < *times.end())
        });
    }

    /// Takes a record of any type.
    fn note(&mut self, record: &Record<'_>) {
        let mut body = record.body();
        if record.kind == RecordType::HEADER_EVENT_TYPE && body.bytes(8) == Ok(MAGIC) {
            match (body.u16(), Reading::parse(&mut body)) {
                (Ok(VERSION), Ok(reading)) => self.all.push(reading),
                _ => self.unreadable += 1,
            }
        }
    }

    /// What to tell of the readings that are left out.
    pub fn shortfall(&self) -> Option<String> {
        let count = Some(self.unreadable).filter(|&count| count > 0)?;
        Some(format!("{count} resctrl readings are damaged, or need a newer ferf, and are left out"))
    }

    /// The readings as counters for a timeline.
    pub fn series(&self) -> Vec<Series> {
        let mut all = BTreeMap::new();
        for reading in &self.all {
            for entry in &reading.entries {
                let series =
                    all.entry((&reading.target, &reading.domain, &entry.event)).or_insert_with(|| Series {
                        name: format!("{} {} ({})", entry.event, reading.domain, reading.target),
                        unit: if entry.is_level { entry.unit.clone() } else { format!("{}/s", entry.unit) },
                        is_level: entry.is_level,
                        points: Vec::new(),
                    });
                series.points.push((reading.begin, reading.end, reading.rate(entry)));
            }
        }
        all.into_values().collect()
    }
}

/// A source that notes the readings among the records that it passes on.
pub struct Tap<'a> {
    /// Where the records come from.
    pub source: &'a mut dyn Source,
    /// What has passed.
    pub readings: Readings,
}

impl Source for Tap<'_> {
    fn description(&self) -> &Description {
        self.source.description()
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        let is_filled = self.source.fill(chunk)?;
        if is_filled {
            chunk
                .records(self.source.description().order)
                .for_each(|(_, record)| self.readings.note(&record));
        }
        Ok(is_filled)
    }

    fn reopen(&self) -> Option<Box<dyn Source>> {
        self.source.reopen()
    }

    fn progress(&self) -> Option<f64> {
        self.source.progress()
    }
}

#[test]
fn a_reading_comes_back_and_a_cut_or_later_one_is_counted() {
    let entry = |value| Entry { event: TOTAL.into(), unit: "bytes".into(), is_level: false, value };
    let [target, domain, cpus] = ["command", "L3_01", "2-3"].map(String::from);
    let reading = Reading {
        begin: 5,
        end: 9,
        target,
        domain,
        cpus,
        entries: vec![entry(Ok(8.0)), entry(Err(Gap::Fell))],
    };
    let (mut bytes, mut readings) = (Vec::new(), Readings::default());
    reading.write(&mut bytes);
    let record = Record::parse(&bytes, ByteOrder::NATIVE).unwrap();
    let later = [&bytes[..16], &2u16.to_ne_bytes(), &bytes[18..]].concat();
    for bytes in [&bytes[..], &bytes[..70], &later] {
        readings.note(&Record { bytes, ..record });
    }
    assert_eq!(readings.series()[0].points, [(5, 9, Ok(2e9)), (5, 9, Err(Gap::Fell))]);
    assert_eq!((readings.all, readings.unreadable), (vec![reading], 2));
}
