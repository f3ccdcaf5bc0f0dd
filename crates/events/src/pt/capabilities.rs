//! What a CPU's Processor Trace can do, and so which terms it takes.

use std::collections::BTreeMap;

use ferf_host::machine::{self, PMU_FOLDER};
use ferf_host::{Host, cpu_list};

use super::PMU;
use crate::spec::parse_terms;

/// A term of `intel_pt//`. Its bits are those of the CPU's control register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    /// Its name.
    pub name: &'static str,
    /// What it does.
    pub meaning: &'static str,
    first_bit: u32,
    width: u32,
    /// The capability without which it must be 0.
    needs: Option<&'static str>,
    /// The capability whose bits are its legal values.
    values: Option<&'static str>,
}

macro_rules! terms {
    ($($constant:ident $name:literal $bit:literal $width:literal $needs:expr, $values:expr, $meaning:literal;)*) => {
        impl Term {
            $(#[doc = $meaning]
            pub const $constant: Self = Self {
                name: $name, meaning: $meaning, first_bit: $bit, width: $width, needs: $needs, values: $values,
            };)*
            /// Every term, but `pt`, which only says that `branch` is meant as it is.
            pub const ALL: &[Self] = &[$(Self::$constant),*];
        }
    };
}

terms! {
    BRANCH "branch" 13 1 None, None, "trace control flow";
    NORETCOMP "noretcomp" 11 1 None, None, "give every return its address";
    TSC "tsc" 10 1 None, None, "time stamps";
    MTC "mtc" 9 1 Some("mtc"), None, "ticks of the crystal clock";
    MTC_PERIOD "mtc_period" 14 4 Some("mtc"), Some("mtc_periods"), "one in 2^N of those ticks";
    CYC "cyc" 1 1 Some("psb_cyc"), None, "counts of cycles";
    CYC_THRESH "cyc_thresh" 19 4 Some("psb_cyc"), Some("cycle_thresholds"), "at least 2^(N-1) cycles apart";
    PSB_PERIOD "psb_period" 24 4 Some("psb_cyc"), Some("psb_periods"), "2^(N+11) bytes between points of synchronisation";
    PTW "ptw" 12 1 Some("ptwrite"), None, "operands of ptwrite";
    FUP_ON_PTW "fup_on_ptw" 5 1 Some("ptwrite"), None, "and the address of each";
    PWR_EVT "pwr_evt" 4 1 Some("power_event_trace"), None, "power events";
    EVENT "event" 31 1 Some("event_trace"), None, "interrupts and other events";
    NOTNT "notnt" 55 1 Some("tnt_disable"), None, "leave out conditional branches";
}

/// The bit of the term `pt`.
const PASS_THROUGH: u64 = 1;
/// perf's periods are the nearest to this.
const USUAL_PERIOD: u64 = 3;

impl Term {
    /// Its bits in a config.
    pub fn mask(self) -> u64 {
        ((1 << self.width) - 1) << self.first_bit
    }

    /// Its value in a config.
    pub fn of(self, config: u64) -> u64 {
        (config & self.mask()) >> self.first_bit
    }

    fn bits(self, value: u64) -> u64 {
        value << self.first_bit
    }
}

/// The facts in the PMU's folder.
#[derive(Clone, Debug, Default)]
pub struct Capabilities {
    /// The numbers in `caps`, by name.
    pub values: BTreeMap<String, u64>,
    /// The ratio of the CPU's nominal frequency to its bus clock; 0 if unknown.
    pub max_nonturbo_ratio: u64,
    /// Ticks of the time-stamp counter for each of the crystal clock, as a fraction; zeros if unknown.
    pub tsc_ctc_ratio: (u32, u32),
    /// Kernels before 4.12 always trace branches, and have no term for it.
    has_branch_term: bool,
}

impl Capabilities {
    /// Reads them; or says why this machine has no Processor Trace.
    pub fn of(host: &dyn Host) -> Result<Self, String> {
        let file = |name: &str| host.text(&format!("{PMU_FOLDER}/{PMU}/{name}"));
        file("type").ok_or_else(|| absence(host))?;
        let value =
            |name: String| u64::from_str_radix(&file(&format!("caps/{name}"))?, 16).ok().map(|it| (name, it));
        let ratio = |text: String| text.split_once(':').and_then(|(n, d)| n.parse().ok().zip(d.parse().ok()));
        Ok(Self {
            values: host
                .list(&format!("{PMU_FOLDER}/{PMU}/caps"))
                .into_iter()
                .flatten()
                .filter_map(value)
                .collect(),
            max_nonturbo_ratio: file("max_nonturbo_ratio").and_then(|text| text.parse().ok()).unwrap_or(0),
            tsc_ctc_ratio: file("tsc_art_ratio").and_then(ratio).unwrap_or_default(),
            has_branch_term: file("format/branch").is_some(),
        })
    }

    /// Those of an encoder in software, which has any period but no threshold for cycles, with these clocks.
    pub fn of_encoder(max_nonturbo_ratio: u64, tsc_ctc_ratio: (u32, u32)) -> Self {
        let all = ["mtc", "mtc_periods", "psb_cyc", "psb_periods"];
        let values = all.map(|name| (name.into(), u16::MAX.into())).into();
        Self { values, max_nonturbo_ratio, tsc_ctc_ratio, has_branch_term: true }
    }

    /// A capability's number; 0 if it is absent.
    pub fn get(&self, name: &str) -> u64 {
        self.values.get(name).copied().unwrap_or(0)
    }

    /// The values that a term may have, in order.
    pub fn legal_values(&self, term: Term) -> Vec<u32> {
        let bits = match (term.needs, term.values) {
            (Some(needed), _) if self.get(needed) == 0 => 0b01,
            (_, Some(values)) => self.get(values) | u64::from(term != Term::MTC_PERIOD),
            _ => 0b11,
        };
        (0..1 << term.width).filter(|value| bits >> value & 1 != 0).collect()
    }

    /// The config of `intel_pt//`, which is perf's.
    pub fn default_config(&self) -> u64 {
        let period = |term: Term| {
            let legal = || self.legal_values(term).into_iter().map(u64::from);
            term.bits(legal().rfind(|&value| value <= USUAL_PERIOD).or(legal().next()).unwrap_or(0))
        };
        let mut config = Term::TSC.mask();
        if self.has_branch_term {
            config |= PASS_THROUGH | Term::BRANCH.mask();
        }
        if self.get("mtc") != 0 && self.get("mtc_periods") != 0 {
            config |= Term::MTC.mask() | period(Term::MTC_PERIOD) | period(Term::PSB_PERIOD);
        }
        config
    }

    /// The default config, changed by terms such as `cyc,psb_period=0`.
    pub fn config(&self, terms: &str) -> Result<u64, String> {
        let mut config = self.default_config();
        for given in parse_terms(terms) {
            let term = Term::ALL.iter().find(|term| term.name == given.key).ok_or_else(|| {
                let usable = Term::ALL.iter().filter(|term| self.legal_values(**term).len() > 1);
                let names: Vec<_> = usable.map(|term| term.name).collect();
                format!("there is no term '{}'; use {}", given.key, names.join(", "))
            })?;
            let value = Some(given.number()?).filter(|value| value >> term.width == 0);
            config = config & !term.mask() | term.bits(value.ok_or_else(|| self.refusal(*term))?);
        }
        self.check(config).map(|()| config)
    }

    /// Refuses what the kernel would, with a better reason.
    pub(crate) fn check(&self, config: u64) -> Result<(), String> {
        let is_used =
            |term: &&Term| **term != Term::MTC_PERIOD || config & (Term::MTC.mask() | term.mask()) != 0;
        let is_illegal = |term: &&Term| !self.legal_values(**term).contains(&(term.of(config) as u32));
        if let Some(term) = Term::ALL.iter().filter(is_used).find(is_illegal) {
            return Err(self.refusal(*term));
        }
        let unknown = Term::ALL.iter().fold(config & !PASS_THROUGH, |rest, term| rest & !term.mask());
        if Term::FUP_ON_PTW.of(config) > Term::PTW.of(config) {
            Err("fup_on_ptw needs ptw".into())
        } else if Term::BRANCH.of(config) > config & PASS_THROUGH {
            Err("branch needs pt; leave out pt=0".into())
        } else if unknown != 0 {
            Err(format!("the bits {unknown:#x} of config belong to no term"))
        } else {
            Ok(())
        }
    }

    fn refusal(&self, term: Term) -> String {
        match term.needs.filter(|needed| self.get(needed) == 0) {
            Some(needed) => format!("{} needs the capability {needed}, which this tracer lacks", term.name),
            None => format!("{} must be one of {}", term.name, cpu_list::format(&self.legal_values(term))),
        }
    }
}

fn absence(host: &dyn Host) -> String {
    let cpuinfo = host.text("/proc/cpuinfo").unwrap_or_default();
    let has_flag =
        |flag| machine::field(&cpuinfo, "flags").is_some_and(|all| all.split(' ').any(|it| it == flag));
    let cause = match machine::field(&cpuinfo, "vendor_id") {
        Some("AuthenticAMD") => "its CPU is AMD's",
        Some("GenuineIntel") if has_flag("intel_pt") => {
            "its CPU has it, but the kernel offers no intel_pt PMU; the kernel's log may say why"
        }
        Some("GenuineIntel") if has_flag("hypervisor") => "it is a virtual machine whose hypervisor hides it",
        Some("GenuineIntel") => "its CPU lacks it, or the firmware has turned it off",
        _ => "its CPU is not Intel's",
    };
    format!(
        "this machine has no Intel Processor Trace: {cause}; 'ferf pt encode -o perf.data -- COMMAND' traces an \
         x86-64 program without it"
    )
}
