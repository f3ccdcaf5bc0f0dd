//! The PMUs in sysfs, with their formats and aliases.

use ferf_abi::{Attr, EventType};
use ferf_host::machine::{PMU_FOLDER, is_core_pmu};
use ferf_host::{Host, cpu_list};

use crate::spec::{Term, parse_terms};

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

    /// Whether `name` means this PMU: `imc` and `uncore_imc` both cover `uncore_imc_0`.
    pub(crate) fn is_in_family(&self, name: &str) -> bool {
        let family = self.name.trim_end_matches(|character: char| character.is_ascii_digit());
        let family = family.trim_end_matches('_');
        [self.name.as_str(), family]
            .iter()
            .any(|own| *own == name || own.strip_prefix("uncore_") == Some(name))
    }

    fn entries(&self, host: &dyn Host, folder: &str) -> Vec<String> {
        host.list(&format!("{PMU_FOLDER}/{}/{folder}", self.name)).unwrap_or_default()
    }

    fn entry(&self, host: &dyn Host, folder: &str, name: &str) -> Option<String> {
        let name = self.entries(host, folder).into_iter().find(|entry| entry.eq_ignore_ascii_case(name))?;
        host.text(&format!("{PMU_FOLDER}/{}/{folder}/{name}", self.name))
    }

    /// The terms of an event that the PMU names.
    pub(crate) fn alias(&self, host: &dyn Host, name: &str) -> Option<Vec<Term>> {
        self.entry(host, "events", name).map(|terms| parse_terms(&terms))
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
