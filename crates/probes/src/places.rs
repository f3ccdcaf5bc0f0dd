//! The addresses that a function, a line or a marker comes to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use ferf_binaries::{DebugEntries, Instance, Marker, Statement};

use crate::names::{Fit, Wanted, is_fragment, path};
use crate::syntax::{Place, Within};
use crate::{Point, Result, Subject, error};

/// One place for a probe.
#[derive(Clone, Debug, Default)]
pub(crate) struct Site {
    /// Its virtual address, in the ELF file.
    pub address: u64,
    /// The function's scopes and name.
    pub function: String,
    /// The copy of the function whose variables are meant.
    pub scope: Option<Instance>,
    pub marker: Option<Marker>,
    /// The kernel's own name for it, if no vmlinux has it.
    pub listed: Option<String>,
}

impl Site {
    pub fn is_inlined(&self) -> bool {
        self.scope.as_ref().is_some_and(|scope| scope.is_inlined)
    }
}

/// Whether a compiler's path is the file that the user named by its last parts.
pub(crate) fn is_file(path: &str, named: &str) -> bool {
    let parts = |path| Path::new(path).components().rev().filter(|part| *part != Component::CurDir);
    let mut own = parts(path);
    parts(named).take_while(|part| *part != Component::ParentDir).all(|part| own.next() == Some(part))
}

/// The function, among those active at a statement, in whose text it stands.
pub(crate) fn owner(entries: &DebugEntries, statement: &Statement) -> Option<Instance> {
    let mut active = entries.instances_at(statement.address);
    active.retain(|it| it.file.as_ref() == Some(&statement.file) && it.line <= statement.line);
    active.into_iter().max_by_key(|it| it.line)
}

impl Subject {
    pub(crate) fn sites(&self, point: &Point) -> Result<Vec<Site>> {
        let mut sites = match &point.place {
            Place::Marker { provider, name } => self.marker_sites(provider, name)?,
            Place::Address(address) => vec![self.site_at(*address)?],
            Place::Line { file, line } => self.line_sites(file, *line)?,
            Place::Function { name, file, within } => {
                self.sites_within(self.copies(name, file.as_deref())?, *within)?
            }
        };
        if self.limits.skips_inlined {
            sites.retain(|site| !site.is_inlined());
        }
        match sites.len() {
            0 => Err(error!("'{}' exists only as inlined copies; leave out --no-inlines", point.text)),
            count if count > self.limits.places => Err(error!(
                "'{}' is in {count} places, and the limit is {}; narrow it, or use 'ferf probe --max-probes'",
                point.text, self.limits.places
            )),
            _ => Ok(sites),
        }
    }

    /// The start of every copy of the functions that a name means.
    pub(crate) fn copies(&self, name: &str, file: Option<&str>) -> Result<Vec<Site>> {
        let wanted = Wanted::new(name);
        let entries = if file.is_some() { Some(self.entries_for("@FILE")?) } else { self.entries() };
        let symbols = self.functions(|stored, _| wanted.may_be(stored));
        let fragments: BTreeSet<_> =
            symbols.iter().filter(|it| is_fragment(&it.stored)).map(|it| it.address).collect();
        let mut found = Vec::new();
        for instance in entries.map(|it| it.instances(&|stored| wanted.may_be(stored))).unwrap_or_default() {
            if instance.is_inlined || !fragments.contains(&instance.entry) {
                let (fit, function) = (wanted.fit(&instance.stored, &instance.shown), path(&instance.shown));
                found.extend(fit.map(|fit| {
                    (
                        fit,
                        Site { address: instance.entry, function, scope: Some(instance), ..Site::default() },
                    )
                }));
            }
        }
        for symbol in symbols.iter().filter(|it| it.stored == name || !is_fragment(&it.stored)) {
            match wanted.fit(&symbol.stored, &symbol.shown) {
                Some(Fit::Whole) if symbol.is_indirect => {
                    return Err(error!(
                        "{name} only chooses one of several functions when it is loaded; probe those, as in '__{name}_*', which need the debug package"
                    ));
                }
                Some(fit) if !symbol.is_indirect => {
                    let scope = entries.and_then(|it| it.instances_at(symbol.address).into_iter().next());
                    found.push((
                        fit,
                        Site {
                            address: symbol.address,
                            function: path(&symbol.shown),
                            scope,
                            ..Site::default()
                        },
                    ));
                }
                _ => {}
            }
        }
        let is_in_file = |site: &Site| {
            file.is_none_or(|file| site.scope.iter().flat_map(|it| &it.file).any(|own| is_file(own, file)))
        };
        let lasting = self.lasting_code();
        found.retain(|(_, site)| is_in_file(site) && lasting.contains(&site.address));
        if found.is_empty() && file.is_none() {
            found = self.listed_copies(&wanted);
        }
        let best = found.iter().map(|(fit, _)| *fit).min().ok_or_else(|| {
            let place = file.map(|file| format!(" in {file}")).unwrap_or_default();
            let lack =
                if self.path.is_some() && self.binary.is_stripped() { ", but it is stripped" } else { "" };
            error!(
                "{} has no function '{name}'{place}{lack}; 'ferf probe -F' lists its functions",
                self.name()
            )
        })?;
        let mut sites: Vec<_> =
            found.into_iter().filter(|(fit, _)| *fit == best).map(|(_, site)| site).collect();
        // An inlined copy may start where its caller does, and both are then called.
        let key = |site: &Site| {
            (
                site.address,
                site.listed.clone(),
                (best == Fit::Glob).then(|| site.scope.as_ref().map(|it| it.shown.clone())),
            )
        };
        sites.sort_by_cached_key(key);
        sites.dedup_by_key(|site| key(site));
        Ok(sites)
    }

    /// The kernel frees the code that only its start needs.
    fn lasting_code(&self) -> std::ops::Range<u64> {
        let bounds =
            self.path.is_none().then(|| Some(self.address_of("_stext")?..self.address_of("_etext")?));
        bounds.flatten().unwrap_or(0..u64::MAX)
    }

    fn listed_copies(&self, wanted: &Wanted<'_>) -> Vec<(Fit, Site)> {
        let fitting = self.listed_functions(wanted.word.needle()).filter(|(_, name, _)| !is_fragment(name));
        let fitting: Vec<_> =
            fitting.filter_map(|listed| Some((wanted.fit(listed.1, listed.1)?, listed))).collect();
        let mut counts = BTreeMap::new();
        fitting.iter().for_each(|(_, (_, name, module))| *counts.entry((*name, *module)).or_insert(0) += 1);
        let text = self.listed_functions(b" _text\n").next().map_or(0, |(address, ..)| address);
        let site = |&(fit, (address, name, module)): &(Fit, (u64, &str, Option<&str>))| {
            let listed = match module {
                Some(module) => format!("{module}:{name}"),
                // The kernel refuses a name that several functions have.
                None if counts[&(name, None)] > 1 && text != 0 => {
                    format!("_text+{}", address.wrapping_sub(text))
                }
                None => name.into(),
            };
            (fit, Site { function: path(name), listed: Some(listed), ..Site::default() })
        };
        fitting.iter().map(site).collect()
    }

    fn sites_within(&self, copies: Vec<Site>, within: Within) -> Result<Vec<Site>> {
        let name = copies[0].function.clone();
        match within {
            Within::Entry | Within::Return => Ok(copies),
            Within::Offset(offset) => {
                let shifted = |site: Site| match &site.listed {
                    Some(listed) if listed.contains('+') => {
                        Err(error!("several functions are called {name}; an offset needs one"))
                    }
                    Some(listed) => Ok(Site { listed: Some(format!("{listed}+{offset}")), ..site }),
                    None if self.function_at(site.address).is_some_and(|it| offset < it.size) => self
                        .site_at(site.address.wrapping_add(offset))
                        .map(|at| Site { address: at.address, ..site }),
                    None => Err(error!("{name}+{offset} is past the function's end")),
                };
                let whole: Vec<_> = copies
                    .into_iter()
                    .filter(|site| !site.is_inlined())
                    .map(shifted)
                    .collect::<Result<_>>()?;
                Some(whole)
                    .filter(|it| !it.is_empty())
                    .ok_or_else(|| error!("{name} is always inlined, so it has no offsets; give a line"))
            }
            Within::Line(relative) => {
                let entries = self.entries_for(":LINE")?;
                let mut sites = Vec::new();
                let scopes = copies.iter().flat_map(|site| &site.scope);
                let starts: BTreeSet<_> = scopes.filter_map(|it| Some((it.file.clone()?, it.line))).collect();
                for (file, start) in starts {
                    let mut statements = entries.statements(&|path| path == &*file);
                    statements.retain(|it| it.line.checked_sub(start) == Some(relative));
                    let is_own = |site: &Site| site.scope.as_ref().is_none_or(|it| it.line == start);
                    sites.extend(self.first_of_each_copy(entries, &statements).into_iter().filter(is_own));
                }
                sites
                    .iter_mut()
                    .filter(|site| site.scope.is_none())
                    .for_each(|site| site.function.clone_from(&name));
                Some(sites).filter(|it| !it.is_empty()).ok_or_else(|| {
                    error!("no statement starts on line {relative} of {name}; 'ferf probe -L {name}' numbers the lines that have one")
                })
            }
        }
    }

    /// A breakpoint in the middle of an instruction would change the program.
    fn site_at(&self, address: u64) -> Result<Site> {
        let function = self
            .function_at(address)
            .ok_or_else(|| error!("no function of {} is known at {address:#x}", self.name()))?;
        let steps = self.steps(&function).unwrap_or_default();
        if address != function.address && steps.iter().all(|step| step.address != address) {
            let offsets = steps.iter().map(|step| step.address - function.address);
            let asked = address.wrapping_sub(function.address);
            let remedy = offsets
                .min_by_key(|offset| offset.abs_diff(asked))
                .map(|offset| format!("; one does at +{offset}"));
            return Err(error!(
                "no instruction is known to start at {}+{asked}{}",
                function.shown,
                remedy.unwrap_or_default()
            ));
        }
        let scope = self.entries().and_then(|it| it.instances_at(address).into_iter().next());
        Ok(Site { address, function: path(&function.shown), scope, ..Site::default() })
    }

    fn line_sites(&self, file: &str, line: u32) -> Result<Vec<Site>> {
        let entries = self.entries_for("FILE:LINE")?;
        let mut statements = entries.statements(&|path| is_file(path, file));
        let nearest = statements.iter().map(|it| it.line).min_by_key(|own| (*own < line, own.abs_diff(line)));
        let nearest =
            nearest.ok_or_else(|| error!("{} has no code from a file called {file}", self.name()))?;
        statements.retain(|statement| statement.line == line);
        let sites = Some(self.first_of_each_copy(entries, &statements)).filter(|it| !it.is_empty());
        sites
            .ok_or_else(|| error!("no statement starts on line {line} of {file}; one does on line {nearest}"))
    }

    /// A line's later statements, such as a loop's test, would make one pass count as several.
    fn first_of_each_copy(&self, entries: &DebugEntries, statements: &[Statement]) -> Vec<Site> {
        let (lasting, mut seen) = (self.lasting_code(), foldhash::HashSet::default());
        let site = |statement: &Statement| {
            let scope = owner(entries, statement);
            let function = scope.clone().or_else(|| entries.instances_at(statement.address).pop())?;
            let site = Site {
                address: statement.address,
                function: path(&function.shown),
                scope,
                ..Site::default()
            };
            seen.insert(function.id).then_some(site)
        };
        let mut sites: Vec<_> =
            statements.iter().filter(|it| lasting.contains(&it.address)).filter_map(site).collect();
        sites.dedup_by_key(|site| site.address);
        sites
    }
}
