//! A request, turned into the lines that define its events in the kernel.

use std::path::PathBuf;

use ferf_binaries::{Location, Unavailable, Variable};
use ferf_disasm::Branch;

use crate::arguments::{Field, Reader};
use crate::fetch::{Fetched, Fetcher};
use crate::names::identifier;
use crate::places::Site;
use crate::syntax::{Argument, Place, Within};
use crate::{Request, Result, Subject, error, markers};

/// The kernel takes 63 bytes, and suffixes need some.
const NAME_LIMIT: usize = 52;

/// One event, with every place at which it fires.
#[derive(Clone, Debug)]
pub struct Probe {
    /// Its group.
    pub group: String,
    /// Its name in the group.
    pub event: String,
    /// Where it is and what it records, for people.
    pub description: String,
    pub(crate) is_return: bool,
    /// `None` in the kernel.
    pub(crate) file: Option<PathBuf>,
    /// Each place's offset or symbol, and what is fetched there.
    pub(crate) places: Vec<(String, Vec<String>)>,
}

impl Probe {
    /// Its definitions, one for each place.
    pub fn lines(&self) -> Vec<String> {
        let file = self.file.as_ref().map(|path| format!("{}:", path.display())).unwrap_or_default();
        let start =
            format!("{}:{}/{} {file}", if self.is_return { 'r' } else { 'p' }, self.group, self.event);
        let line = |(place, fields): &(String, Vec<String>)| {
            fields.iter().fold(format!("{start}{place}"), |line, it| line + " " + it)
        };
        self.places.iter().map(line).collect()
    }
}

/// A field, and whether the user named it.
type Wish = (Field, bool);

impl Subject {
    /// The events that a request comes to: one, or one for each function that a glob matches.
    pub fn probes(&self, request: &Request, notices: &mut Vec<String>) -> Result<Vec<Probe>> {
        let mut sites = self.sites(&request.point)?;
        if request.point.is_return() {
            self.check_returns(&mut sites, notices)?;
        }
        let mut events: Vec<((String, String), Vec<Site>)> = Vec::new();
        for site in sites {
            let names = self.names(request, &site);
            match events.iter_mut().find(|(own, _)| *own == names) {
                Some((_, sites)) => sites.push(site),
                None => events.push((names, vec![site])),
            }
        }
        events.into_iter().map(|(names, sites)| self.probe(request, names, sites, notices)).collect()
    }

    fn check_returns(&self, sites: &mut Vec<Site>, notices: &mut Vec<String>) -> Result<()> {
        let (name, count) = (sites[0].function.clone(), sites.len());
        if self.is_go() {
            return Err(error!(
                "a return probe would crash this Go program when its stack moves; probe the function's last lines"
            ));
        }
        sites.retain(|site| !site.is_inlined());
        match count - sites.len() {
            _ if sites.is_empty() => {
                return Err(error!("{name} is always inlined, so it never returns; probe one of its lines"));
            }
            0 => {}
            inlined => {
                notices.push(format!("{name} is inlined in {inlined} places, which have no return to probe"))
            }
        }
        let is_leaf = |site: &Site| {
            let steps = self.function_at(site.address).and_then(|function| self.steps(&function));
            steps.is_some_and(|steps| {
                let inside = steps
                    .first()
                    .zip(steps.last())
                    .map_or(0..=0, |(first, last)| first.address..=last.address);
                steps.iter().all(|step| {
                    step.branch.is_none_or(|it| {
                        it == Branch::Return || step.target.is_some_and(|to| inside.contains(&to))
                    })
                })
            })
        };
        if self.path.is_some() && self.may_throw() && !sites.iter().all(is_leaf) {
            notices.push(format!("while its return is probed, an exception or a panic that passes through {name} ends the program; 'ferf latency' avoids that"));
        }
        Ok(())
    }

    /// A site's group and event, as perf names them.
    fn names(&self, request: &Request, site: &Site) -> (String, String) {
        let group = match (&site.marker, &self.path) {
            (Some(marker), _) => format!("sdt_{}", marker.provider),
            (None, Some(path)) => {
                let file = path.file_name().unwrap_or_default().to_string_lossy();
                format!(
                    "probe_{}",
                    file.split(|it: char| !it.is_ascii_alphanumeric() && it != '_')
                        .next()
                        .unwrap_or_default()
                )
            }
            (None, None) => "probe".into(),
        };
        let event = request.event.clone().unwrap_or_else(|| match &request.point.place {
            Place::Function { within: Within::Line(line), .. } => {
                identifier(&format!("{}_L{line}", site.function), NAME_LIMIT)
            }
            _ => identifier(&site.function, NAME_LIMIT),
        });
        let suffix = if request.point.is_return() { "__return" } else { "" };
        (request.group.clone().unwrap_or_else(|| identifier(&group, NAME_LIMIT)), event + suffix)
    }

    fn probe(
        &self,
        request: &Request,
        (group, event): (String, String),
        mut sites: Vec<Site>,
        notices: &mut Vec<String>,
    ) -> Result<Probe> {
        let wishes =
            sites.iter_mut().map(|site| self.wishes(request, site, notices)).collect::<Result<Vec<_>>>()?;
        // The places of one event must agree on its fields.
        let is_shared = |field: &Field| {
            wishes.iter().all(|others| {
                others.iter().any(|(it, _)| (&it.label, &it.kind) == (&field.label, &field.kind))
            })
        };
        for (field, is_named) in wishes.iter().flatten().filter(|(field, _)| !is_shared(field)) {
            if *is_named {
                return Err(error!(
                    "'{}' has different types in the copies of {}; add a cast, or name one copy in full",
                    field.label, request.point.text
                ));
            }
            notices.push(format!(
                "'{}' is left out of {event}: it cannot be read alike in all {} places",
                field.label,
                sites.len()
            ));
        }
        let shared: Vec<_> =
            wishes[0].iter().map(|(field, _)| field).filter(|field| is_shared(field)).collect();
        let mut places = Vec::new();
        for (site, wishes) in sites.iter().zip(&wishes) {
            let own = shared
                .iter()
                .filter_map(|field| wishes.iter().map(|(it, _)| it).find(|it| it.label == field.label));
            places.push((self.place(site)?, written(own)));
        }
        places.dedup_by(|one, other| one.0 == other.0);
        let point = match &request.point.place {
            Place::Function { name, .. } if name.contains(['*', '?']) && request.event.is_none() => {
                request.point.text.replacen(name, &sites[0].function, 1)
            }
            _ => request.point.text.clone(),
        };
        let labels: Vec<_> = shared.iter().map(|field| field.label.clone()).collect();
        let description = describe(&point, self.path.as_ref(), &labels);
        Ok(Probe {
            group,
            event,
            description,
            is_return: request.point.is_return(),
            file: self.path.clone(),
            places,
        })
    }

    pub(crate) fn place(&self, site: &Site) -> Result<String> {
        if let Some(listed) = &site.listed {
            return Ok(listed.clone());
        }
        if self.path.is_none() {
            let text = self.address_of("_text").ok_or_else(|| error!("vmlinux has no symbol _text"))?;
            return Ok(format!("_text+{}", site.address.wrapping_sub(text)));
        }
        let offset = |address| {
            self.image()?.offset_of_address(address).ok_or_else(|| {
                error!(
                    "{} does not hold the address {address:#x}; name the program, not its debug file",
                    self.name()
                )
            })
        };
        let semaphore = site.marker.as_ref().and_then(|marker| marker.semaphore).map(offset).transpose()?;
        Ok(format!(
            "{:#x}{}",
            offset(site.address)?,
            semaphore.map(|at| format!("({at:#x})")).unwrap_or_default()
        ))
    }

    /// The variables at a site. One at a function's start moves past the prologue if those that are wanted need it.
    pub(crate) fn variables(&self, site: &mut Site, is_wanted: impl Fn(&Variable) -> bool) -> Vec<Variable> {
        let Some((entries, scope)) = self.entries().zip(site.scope.as_ref()) else { return Vec::new() };
        let variables = entries.variables(scope, site.address);
        let is_early =
            |it: &Variable| is_wanted(it) && it.location == Location::Unavailable(Unavailable::InPrologue);
        match (site.address == scope.entry && !scope.is_inlined && variables.iter().any(is_early))
            .then(|| entries.prologue_end(scope))
        {
            Some(Some(later)) => {
                site.address = later;
                entries.variables(scope, later)
            }
            _ => variables,
        }
    }

    fn wishes(&self, request: &Request, site: &mut Site, notices: &mut Vec<String>) -> Result<Vec<Wish>> {
        let is_in = |argument: &Argument, variable: &Variable| match argument.text.as_str() {
            "$vars" => true,
            "$params" => variable.is_parameter,
            _ => argument.variable() == variable.name,
        };
        if let Some((marker, entries)) =
            site.marker.as_ref().zip(self.entries().filter(|_| !request.arguments.is_empty()))
        {
            site.scope = entries.instances_at(marker.address).pop();
        }
        let (start, is_return) = (site.address, request.point.is_return());
        let needs_variables = !is_return && !request.arguments.is_empty();
        let variables = if needs_variables {
            self.variables(site, |it| request.arguments.iter().any(|argument| is_in(argument, it)))
        } else {
            Vec::new()
        };
        if site.address != start && self.starts_loop(site.address) {
            notices.push(format!(
                "{} starts with a loop, so a probe after its prologue fires on each pass",
                site.function
            ));
        }
        let fetcher = Fetcher { subject: self, address: site.address };
        let mut optional =
            site.marker.as_ref().map(|marker| markers::fields(marker, &fetcher)).unwrap_or_default();
        let mut wishes = Vec::new();
        let mut take = |optional: &mut Vec<(String, Fetched<Field>)>, wishes: &mut Vec<Wish>| {
            for (name, field) in optional.drain(..) {
                match field {
                    Ok(field) => wishes.push((field, false)),
                    Err(reason) => {
                        notices.push(format!("'{name}' is left out of {}: {reason}", site.function))
                    }
                }
            }
        };
        take(&mut optional, &mut wishes);
        for argument in &request.arguments {
            let is_set = ["$vars", "$params"].contains(&argument.text.as_str());
            if is_set && site.listed.is_none() && !is_return {
                let reader =
                    Reader { entries: self.entries_for(&argument.text)?, fetcher: Fetcher { ..fetcher } };
                for variable in variables.iter().filter(|it| is_in(argument, it)) {
                    let one = Argument { name: None, text: variable.name.clone(), cast: None };
                    optional.push((variable.name.clone(), reader.read(&one, variable)));
                }
                take(&mut optional, &mut wishes);
            } else {
                let field = self.field(argument, site, &variables, is_return).map_err(|reason| {
                    error!("cannot read '{}' at {}: {reason}", argument.text, self.describe_site(site))
                });
                wishes.push((field?, true));
            }
        }
        Ok(wishes)
    }

    fn field(
        &self,
        argument: &Argument,
        site: &Site,
        variables: &[Variable],
        is_return: bool,
    ) -> Fetched<Field> {
        let fetcher = Fetcher { subject: self, address: site.address };
        let verbatim = |fetch: &str| Ok(argument.field(fetch.into(), argument.cast.clone()));
        let number = argument.text.strip_prefix("$arg").and_then(|number| number.parse().ok());
        match (argument.text.as_str(), number) {
            // The kernel finds parameters, and their members, in its own BTF.
            ("$params", _) if site.listed.is_some() => return verbatim("$arg*"),
            (text, _) if site.listed.is_some() && text != "$vars" => return verbatim(text),
            ("$retval", _) if !is_return => return Err("only a %return probe has it".into()),
            (_, Some(number)) if self.path.is_some() => {
                let is_entry =
                    self.function_at(site.address).is_some_and(|function| function.address == site.address);
                if !is_entry || is_return || site.is_inlined() {
                    return Err("registers hold the arguments only at the first instruction of a function that is not inlined".into());
                }
                let register = fetcher.argument(number)?;
                let is_string = argument.cast.as_ref().is_some_and(|cast| cast.ends_with("string"));
                return verbatim(&if is_string { format!("+0({register})") } else { register });
            }
            (text, _) if argument.is_raw() && !["$vars", "$params"].contains(&text) => return verbatim(text),
            _ => {}
        }
        let entries = self.entries_for("a variable").map_err(|error| error.0)?;
        let (name, reader) = (argument.variable(), Reader { entries, fetcher });
        if let Some(local) = variables.iter().find(|variable| variable.name == name) {
            return reader.read(argument, local);
        }
        let is_local = || {
            site.scope
                .iter()
                .flat_map(|scope| entries.variables(scope, site.address))
                .any(|it| it.name == name)
        };
        match &entries.globals(name, site.address)[..] {
            _ if is_return && (argument.is_raw() || is_local()) => {
                Err("a function's variables are gone when it returns".into())
            }
            _ if site.scope.is_none() => Err("no debug information describes this function here".into()),
            [global] => reader.read(argument, global),
            [] => Err("no such variable is in scope; 'ferf probe -V' lists those that are".into()),
            _ => Err("several global variables have this name; add its namespace".into()),
        }
    }

    /// A site as `function+offset`.
    pub(crate) fn describe_site(&self, site: &Site) -> String {
        let function = site.listed.is_none().then(|| self.function_at(site.address)).flatten();
        function.map_or(site.function.clone(), |it| {
            format!("{}+{}", it.shown, site.address.wrapping_sub(it.address))
        })
    }
}

/// Fields in the kernel's syntax, each under a name of its own.
fn written<'a>(fields: impl Iterator<Item = &'a Field>) -> Vec<String> {
    let mut taken = Vec::new();
    let write = |field: &Field| {
        let name = field.name.as_ref().map(|name| {
            let earlier = taken.iter().filter(|&other| other == name).count();
            taken.push(name.clone());
            if earlier == 0 { format!("{name}=") } else { format!("{name}_{earlier}=") }
        });
        format!(
            "{}{}{}",
            name.unwrap_or_default(),
            field.fetch,
            field.kind.as_ref().map(|kind| format!(":{kind}")).unwrap_or_default()
        )
    };
    fields.map(write).collect()
}

pub(crate) fn describe(point: &str, file: Option<&PathBuf>, fields: &[String]) -> String {
    let file = file.map(|path| format!(" in {}", path.display())).unwrap_or_default();
    let fields = if fields.is_empty() { String::new() } else { format!(" with {}", fields.join(" ")) };
    format!("on {point}{file}{fields}")
}
