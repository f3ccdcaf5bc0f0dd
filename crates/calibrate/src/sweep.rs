//! Tries each of a PMU's raw codes.

use std::ops::RangeInclusive;
use std::sync::Arc;

use ferf_events::{Plan, PlannedEvent, Pmu};
use ferf_host::Host;

use crate::counter::{Counter, on_cpu_of};
use crate::loops::MIXTURE;
use crate::{Error, Guess};

/// Arm's common events and most vendors' own are below this; its field has room for 65,536.
const LAST_USUAL_EVENT: u64 = 0x3ff;
/// Every quantity occurs in each iteration of the mixture, so a short run rules most codes out.
const SCREENING_ITERATIONS: usize = 256;

/// The values of a PMU's `event` and `umask` fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names are those of sysfs")]
pub struct Code {
    pub event: u64,
    pub umask: Option<u64>,
}

/// A code that counts something known.
#[derive(Debug)]
pub struct Finding {
    /// The code.
    pub code: Code,
    /// What it counts.
    pub guess: Guess,
}

/// What a sweep learned.
#[derive(Debug, Default)]
pub struct Discovery {
    /// The CPU that ran the loops.
    pub cpu: u32,
    /// How many codes were tried.
    pub tried: u64,
    /// How many of them the kernel refused, or found no counter for.
    pub refused: u64,
    /// How many count something in the loops, but nothing that is known.
    pub unexplained: u64,
    /// By code. Of one event's unit masks that count the same, the best fit stands for all.
    pub findings: Vec<Finding>,
}

/// The codes of one PMU, and how to encode them.
pub struct Sweep {
    template: PlannedEvent,
    events: RangeInclusive<u64>,
    /// The config that each bit of the field gives, lowest first.
    event_bits: Vec<u64>,
    umask_bits: Vec<u64>,
}

fn encode(host: &dyn Host, pmu: &Pmu, field: &str, value: u64) -> Result<PlannedEvent, ferf_events::Error> {
    let specs = ferf_events::parse(&format!("{}/{field}={value:#x}/u", pmu.name))?;
    Ok(Plan::resolve(host, &specs)?.groups.swap_remove(0).events.swap_remove(0))
}

fn spread(value: u64, bits: &[u64]) -> u64 {
    bits.iter().enumerate().filter(|(index, _)| value >> index & 1 == 1).map(|(_, bit)| bit).sum()
}

impl Sweep {
    /// Plans to try these event codes, or the usual ones, each with every 8-bit unit mask if the PMU has them.
    pub fn new(host: &dyn Host, pmu: &Pmu, events: Option<RangeInclusive<u64>>) -> Result<Self, Error> {
        let template = encode(host, pmu, "event", events.as_ref().map_or(0, |events| *events.end()))?;
        let bits = |field, last: u64| -> Vec<u64> {
            let values = (0..u64::BITS - last.leading_zeros()).map(|bit| 1 << bit);
            values.map_while(|value| Some(encode(host, pmu, field, value).ok()?.attr.config)).collect()
        };
        let event_bits = bits("event", events.as_ref().map_or(LAST_USUAL_EVENT, |events| *events.end()));
        let events = events.unwrap_or_else(|| 0..=(1 << event_bits.len()) - 1);
        Ok(Self { template, events, event_bits, umask_bits: bits("umask", 0xff) })
    }

    fn codes(&self) -> impl Iterator<Item = Code> {
        let has_umask = !self.umask_bits.is_empty();
        let umasks = 0..1 << self.umask_bits.len();
        let with_umasks =
            move |event| umasks.clone().map(move |umask| Code { event, umask: has_umask.then_some(umask) });
        self.events.clone().flat_map(with_umasks)
    }

    /// How many codes it will try.
    pub fn size(&self) -> u64 {
        (self.events.end().saturating_sub(*self.events.start()).saturating_add(1))
            .saturating_mul(1 << self.umask_bits.len())
    }

    /// Tries them all. It fails if the kernel takes none.
    pub fn run(&self, host: &Arc<dyn Host>) -> Result<Discovery, Error> {
        on_cpu_of(self.template.pmu.as_ref(), |cpu| {
            let (mut discovery, mut refusal) = (Discovery { cpu, ..Default::default() }, None);
            for code in self.codes() {
                discovery.tried += 1;
                match self.try_code(host, code, &mut discovery) {
                    Err(error @ Error::Unsupported(_)) => {
                        discovery.refused += 1;
                        refusal.get_or_insert(error);
                    }
                    other => other?,
                }
            }
            refusal.filter(|_| discovery.refused == discovery.tried).map_or(Ok(discovery), Err)
        })
    }

    fn try_code(&self, host: &Arc<dyn Host>, code: Code, discovery: &mut Discovery) -> Result<(), Error> {
        let mut event = self.template.clone();
        event.attr.config =
            spread(code.event, &self.event_bits) | spread(code.umask.unwrap_or(0), &self.umask_bits);
        let counter = Counter::open(host, &event)?;
        let screening = counter.measure(|| MIXTURE.run(&mut [0; SCREENING_ITERATIONS]))?;
        if screening.count >= SCREENING_ITERATIONS as u64 / 2 {
            match counter.identify()? {
                Some(guess) => discovery.add(Finding { code, guess }),
                None => discovery.unexplained += 1,
            }
        }
        Ok(())
    }
}

impl Discovery {
    fn add(&mut self, new: Finding) {
        let is_alike =
            |old: &&mut Finding| old.code.event == new.code.event && old.guess.quantity == new.guess.quantity;
        match self.findings.iter_mut().find(is_alike) {
            // A margin keeps noise from favouring an arbitrary mask over the lowest.
            Some(old) if new.guess.doubt() + 0.01 < old.guess.doubt() => *old = new,
            Some(_) => {}
            None => self.findings.push(new),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use ferf_abi::AttrFlags;
    use ferf_host::Errno;
    use ferf_host::fake::Fake;

    use super::*;

    /// The configs that reach a kernel which refuses them all, and the sweep's error.
    fn configs(formats: &[(&str, &str)], events: Option<RangeInclusive<u64>>) -> (Vec<u64>, String) {
        let (fake, seen) = (Fake::new("0"), Arc::new(Mutex::new(Vec::new())));
        let log = seen.clone();
        fake.pmu("cpu", 4, formats).refuse(move |event| {
            // As Apple's driver does.
            if !event.attr.flags.contains(AttrFlags::EXCLUDE_GUEST) {
                return Some(Errno::OPNOTSUPP);
            }
            log.lock().unwrap().push(event.attr.config);
            Some(Errno::NOENT)
        });
        let host: Arc<dyn Host> = fake;
        let pmu = Pmu::all(&*host).remove(0);
        let error = Sweep::new(&*host, &pmu, events).and_then(|sweep| sweep.run(&host)).unwrap_err();
        let mut configs = seen.lock().unwrap().clone();
        configs.dedup();
        (configs, error.to_string())
    }

    #[test]
    fn codes_go_where_sysfs_puts_them() {
        let (apple, error) = configs(&[("format/event", "config:0-7")], None);
        assert_eq!(apple, (0..256).collect::<Vec<_>>());
        assert!(error.contains("cannot open cpu/"), "{error}");

        let amd = [("format/event", "config:0-7,32-35"), ("format/umask", "config:8-15")];
        let expected: Vec<_> = (0..256).map(|umask| 1 << 32 | umask << 8 | 0xc0).collect();
        assert_eq!(configs(&amd, Some(0x1c0..=0x1c0)).0, expected);
        assert!(configs(&amd, Some(0..=0x1000)).1.contains("at most 0xfff"));
    }
}
