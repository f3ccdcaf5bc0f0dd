//! The tables that apply to one machine.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use ferf_host::Host;

use crate::machine::{self, Unit};
use crate::store::{self, Section};
use crate::{Error, Event, built_in};

/// A machine's installed and built-in events. Nothing is read before the first question.
pub struct Tables<'a> {
    pub(crate) host: &'a dyn Host,
    folders: Vec<PathBuf>,
    units: OnceCell<Vec<Unit>>,
    cpu_ids: OnceCell<Vec<Option<String>>>,
    sections: OnceCell<Result<Vec<Section>, Error>>,
}

impl<'a> Tables<'a> {
    /// With the user's and the system's tables.
    pub fn for_host(host: &'a dyn Host) -> Self {
        Self::in_folders(host, store::folders())
    }

    /// With the tables in these folders, of which the first counts most.
    pub fn in_folders(host: &'a dyn Host, folders: Vec<PathBuf>) -> Self {
        Self { host, folders, units: OnceCell::new(), cpu_ids: OnceCell::new(), sections: OnceCell::new() }
    }

    pub(crate) fn units(&self) -> &[Unit] {
        self.units.get_or_init(|| Unit::all(self.host))
    }

    pub(crate) fn cores(&self) -> impl Iterator<Item = &Unit> {
        self.units().iter().filter(|unit| unit.is_core)
    }

    /// Every PMU, and its CPU's id if it is a core's.
    fn identified(&self) -> impl Iterator<Item = (&Unit, Option<&String>)> {
        let ids = || self.units().iter().map(|unit| unit.is_core.then(|| unit.cpu_id(self.host))).collect();
        self.units().iter().zip(self.cpu_ids.get_or_init(ids).iter().map(Option::as_ref))
    }

    pub(crate) fn sections(&self) -> Result<&[Section], Error> {
        let load = || match &self.folders[..] {
            [] => Ok(Vec::new()),
            folders => Section::load(folders, &machine::cpu_ids(self.host)),
        };
        self.sections.get_or_init(load).as_deref().map_err(Clone::clone)
    }

    /// The PMUs that an entry of a section is for.
    pub(crate) fn owners(&self, section: &Section, family: &str, compat: &str) -> Vec<&Unit> {
        let is_compatible = |unit: &&Unit| {
            let matches =
                |identifier: String| machine::whole(compat).is_ok_and(|it| it.is_match(&identifier));
            compat.is_empty() || unit.file(self.host, "identifier").is_some_and(matches)
        };
        let owners = self.identified().filter(|(unit, id)| match family {
            "" => id.is_some_and(|id| section.cpu_ids.contains(id)),
            _ => machine::is_in_family(&unit.name, family) || unit.name.eq_ignore_ascii_case(family),
        });
        owners.map(|(unit, _)| unit).filter(is_compatible).collect()
    }

    /// The events of this name, or all, each once for every PMU that has it and with that PMU's name.
    pub fn events(&self, name: Option<&str>) -> Result<Vec<Event>, Error> {
        let name = name.map(str::to_ascii_lowercase);
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        let mut add = |unit: &Unit, event: &Event| {
            if seen.insert((unit.name.clone(), event.name.clone())) {
                found.push(Event { pmu: unit.name.clone(), ..event.clone() });
            }
        };
        for section in self.sections()? {
            for event in section.events(name.as_deref())? {
                self.owners(section, &event.pmu, &event.compat)
                    .into_iter()
                    .for_each(|unit| add(unit, &event));
            }
        }
        for (core, id) in self.identified().filter_map(|(unit, id)| Some((unit, id?))) {
            let events = built_in::events(self.host, core, id);
            let wanted = events.iter().filter(|event| name.as_ref().is_none_or(|name| *name == event.name));
            wanted.for_each(|event| add(core, event));
        }
        Ok(found)
    }

    /// The family of PMUs for which an installed table has this event, whether or not the machine has one.
    pub fn family_of(&self, name: &str) -> Option<String> {
        let name = name.to_ascii_lowercase();
        self.sections().ok()?.iter().find_map(|section| Some(section.events(Some(&name)).ok()?.pop()?.pmu))
    }
}

/// "did you mean a or b? ", for the known names that are closest to an unknown one; empty if none is close.
pub fn near_matches<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let name: String = name.to_ascii_lowercase().chars().take(100).collect();
    let rank = |known: &'a str| {
        let (lower, allowed) = (known.to_ascii_lowercase(), name.len().div_ceil(4).min(4));
        let gap = lower.len().abs_diff(name.len());
        let distance = (gap <= allowed).then(|| strsim::osa_distance(&name, &lower));
        let as_part = (name.len() > 3 && lower.contains(&name)).then_some(allowed + gap);
        Some((distance.filter(|&distance| distance <= allowed).or(as_part)?, known))
    };
    let ranked: BTreeSet<_> = known.into_iter().filter_map(rank).collect();
    let closest: Vec<_> = ranked.into_iter().take(3).map(|(_, known)| known).collect();
    if closest.is_empty() { String::new() } else { format!("did you mean {}? ", closest.join(" or ")) }
}
