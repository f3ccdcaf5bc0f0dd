//! The PMUs in sysfs, with their formats and aliases.

use ferf_abi::{Attr, EventType};
use ferf_host::machine::{PMU_FOLDER, is_core_pmu};
use ferf_host::{Host, cpu_list};
use ferf_tables::Event;

use crate::spec::Term;

/// A source of events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pmu {
    /// Its folder's name.
    pub name: String,
    /// The type of its attrs.
    pub kind: EventType,
    /// Whether it is the PMU of a kind of CPU core.
    pub is_core: bool,
    /// The CPUs to open it on, if not all.
    pub cpus: Option<Vec<u32>>,
}

impl Pmu {
    /// Every PMU of the host, by name.
    pub fn all(host: &dyn Host) -> Vec<Self> {
        let read = |name: String| {
            let file = |file: &str| host.text(&format!("{PMU_FOLDER}/{name}/{file}"));
            let (kind, own_cpus) = (EventType(file("type")?.parse().ok()?), file("cpus"));
            let is_core = is_core_pmu(&name, own_cpus.is_some());
            let cpus = own_cpus.or_else(|| file("cpumask")).and_then(|list| cpu_list::parse(&list));
            Some(Self { name, kind, is_core, cpus })
        };
        host.list(PMU_FOLDER).into_iter().flatten().filter_map(read).collect()
    }

    /// Its name without the number of its instance.
    pub(crate) fn family(&self) -> &str {
        self.name.trim_end_matches(|character: char| character.is_ascii_digit()).trim_end_matches('_')
    }

    /// Whether `name` means this PMU: `imc` and `uncore_imc` both cover `uncore_imc_0`.
    pub(crate) fn is_in_family(&self, name: &str) -> bool {
        !name.is_empty() && ferf_tables::is_in_family(&self.name, name)
    }

    fn entries(&self, host: &dyn Host, folder: &str) -> Vec<String> {
        host.list(&format!("{PMU_FOLDER}/{}/{folder}", self.name)).unwrap_or_default()
    }

    fn entry(&self, host: &dyn Host, folder: &str, name: &str) -> Option<String> {
        let name = self.entries(host, folder).into_iter().find(|entry| entry.eq_ignore_ascii_case(name))?;
        host.text(&format!("{PMU_FOLDER}/{}/{folder}/{name}", self.name))
    }

    /// The events that the PMU names, without the files that describe them.
    pub(crate) fn event_names(&self, host: &dyn Host) -> Vec<String> {
        let is_note = |name: &String| {
            [".scale", ".unit", ".per-pkg", ".snapshot"].iter().any(|end| name.ends_with(end))
        };
        self.entries(host, "events").into_iter().filter(|name| !is_note(name)).collect()
    }

    /// An event that the PMU names, with its scale and unit.
    pub(crate) fn listed_event(&self, host: &dyn Host, name: &str) -> Option<Event> {
        let name = self.event_names(host).into_iter().find(|own| own.eq_ignore_ascii_case(name))?;
        let file = |end: &str| host.text(&format!("{PMU_FOLDER}/{}/events/{name}{end}", self.name));
        let scale_unit = match (file(".scale"), file(".unit")) {
            (None, None) => String::new(),
            (scale, unit) => scale.unwrap_or("1".into()) + &unit.unwrap_or_default(),
        };
        Some(Event { terms: file("")?, name, pmu: self.name.clone(), scale_unit, ..Event::default() })
    }

    /// Whether `key` is one of the PMU's fields.
    pub(crate) fn has_format(&self, host: &dyn Host, key: &str) -> bool {
        self.entry(host, "format", key).is_some()
    }

    /// Puts a term's value in the bits that its format names, such as `config:0-7,32-35`.
    pub(crate) fn encode(&self, host: &dyn Host, term: &Term, attr: &mut Attr) -> Result<(), String> {
        let key = &term.key;
        if let Some(word) = config_word(attr, key) {
            *word = term.number()?;
            return Ok(());
        }
        let format = self.entry(host, "format", key).ok_or_else(|| {
            let own: String = self.entries(host, "format").iter().map(|name| format!("{name}, ")).collect();
            format!(
                "{} has no term or event '{key}'; its terms are {own}config, name, period, freq",
                self.name
            )
        })?;
        let parts = format
            .split_once(':')
            .and_then(|(word, bits)| config_word(attr, word).zip(cpu_list::parse(bits)));
        let (word, bits) = parts
            .filter(|(_, bits)| bits.iter().all(|&bit| bit < u64::BITS))
            .ok_or_else(|| format!("sysfs gives '{key}' the unknown format '{format}'"))?;
        let mut value = term.number()?;
        for bit in &bits {
            *word = *word & !(1 << bit) | (value & 1) << bit;
            value >>= 1;
        }
        if value != 0 {
            return Err(format!("'{key}' is at most {:#x}", (1u128 << bits.len()) - 1));
        }
        Ok(())
    }
}

/// The attr's field of this name.
pub(crate) fn config_word<'a>(attr: &'a mut Attr, name: &str) -> Option<&'a mut u64> {
    match name {
        "config" => Some(&mut attr.config),
        "config1" => Some(&mut attr.config1),
        "config2" => Some(&mut attr.config2),
        "config3" => Some(&mut attr.config3),
        "config4" => Some(&mut attr.config4),
        _ => None,
    }
}
