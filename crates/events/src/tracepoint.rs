//! The kernel's tracepoints: their names, their formats, and the tracing data that a recording keeps of them.

use std::collections::BTreeMap;

use ferf_abi::EventType;
use ferf_host::{Host, Tracefs};
use ferf_kernel_types::{TracingFiles, field_names, format_id};
use ferf_tables::near_matches;
use glob::Pattern;

use crate::spec::EventSpec;
use crate::{Error, GroupSpec, Plan};

/// One tracepoint of the running kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tracepoint {
    /// The `sched` of `sched:sched_switch`.
    pub system: String,
    /// The `sched_switch` of it.
    pub name: String,
    /// Its attr's `config`.
    pub id: u64,
    /// Its `format` file.
    pub format: String,
}

impl Tracepoint {
    /// Reads the one called `SYSTEM:NAME`, or says why it cannot.
    pub fn read(host: &dyn Host, tracefs: &Tracefs, full_name: &str) -> Result<Self, String> {
        let (system, name) = full_name.split_once(':').unwrap_or((full_name, ""));
        let path = tracefs.path(&format!("events/{system}/{name}/format"));
        let format = match host.read(&path) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Err(format!("this user may not read {path}; run ferf as root"));
            }
            Err(_) => return Err(unknown(host, tracefs, full_name)),
        };
        let id = format_id(&format).ok_or_else(|| format!("{path} gives no id"))?;
        Ok(Self { system: system.into(), name: name.into(), id, format })
    }

    /// The one with this id, which takes a search.
    pub(crate) fn with_id(host: &dyn Host, tracefs: &Tracefs, id: u64) -> Result<Self, String> {
        let names = Self::names(host, tracefs, "*:*")?;
        let mut all = names.iter().filter_map(|name| Self::read(host, tracefs, name).ok());
        all.find(|tracepoint| tracepoint.id == id).ok_or_else(|| format!("no tracepoint has the id {id}"))
    }

    /// The sorted names that match `SYSTEM:NAME`, each half of which may hold `*`, `?` and `[...]`.
    pub fn names(host: &dyn Host, tracefs: &Tracefs, pattern: &str) -> Result<Vec<String>, String> {
        let (systems, names) = pattern.split_once(':').unwrap_or((pattern, "*"));
        let [systems, names] = [systems, names].map(|half| Pattern::new(half).map_err(|error| error.msg));
        let (systems, names) = (systems?, names?);
        let list = |folder: &str| host.list(&tracefs.path(folder)).unwrap_or_default();
        let mut found = Vec::new();
        for system in list("events").into_iter().filter(|system| systems.matches(system)) {
            // ftrace's own records have formats too, but only a few can be opened, and those have ids.
            let can_open = |name: &String| match system.as_str() {
                "ftrace" => host.text(&tracefs.path(&format!("events/ftrace/{name}/id"))).is_some(),
                _ => name != "enable" && name != "filter",
            };
            let own = list(&format!("events/{system}")).into_iter().filter(|name| names.matches(name));
            found.extend(own.filter(can_open).map(|name| format!("{system}:{name}")));
        }
        Ok(found)
    }

    /// The fields that a filter can name.
    pub fn fields(&self) -> Vec<String> {
        field_names(&self.format)
    }

    /// Whether it is a kprobe or a uprobe, which someone may want to remove.
    pub fn is_probe(&self) -> bool {
        self.format.contains(" __probe_")
    }

    /// Whether it fires with the registers of user code, so that it counts where the kernel is excluded.
    pub(crate) fn fires_in_user_space(&self) -> bool {
        self.system == "syscalls" || self.is_probe() && self.system != "probe" && self.system != "kprobes"
    }
}

fn unknown(host: &dyn Host, tracefs: &Tracefs, name: &str) -> String {
    let known = Tracepoint::names(host, tracefs, "*:*").unwrap_or_default();
    let near = near_matches(name, known.iter().map(String::as_str));
    format!("this kernel has no such tracepoint; {near}'ferf list tracepoint' names them")
}

/// As [`crate::parse`], with each pattern of tracepoints replaced by those that it matches on this host.
pub fn parse_for(host: &dyn Host, text: &str) -> Result<Vec<GroupSpec>, Error> {
    let mut groups = Vec::new();
    for group in crate::parse(text)? {
        let mut events = Vec::new();
        for spec in &group.events {
            events.extend(matches_of(host, spec).map_err(|cause| Error::new(&spec.text, cause))?);
        }
        if group.is_braced {
            groups.push(GroupSpec { events, ..group });
        } else {
            groups.extend(events.into_iter().map(|event| GroupSpec { events: vec![event], ..group.clone() }));
        }
    }
    Ok(groups)
}

fn matches_of(host: &dyn Host, spec: &EventSpec) -> Result<Vec<EventSpec>, String> {
    if !spec.is_tracepoint() || !spec.head.contains(['*', '?', '[']) {
        return Ok(vec![spec.clone()]);
    }
    let tracefs = Tracefs::find(host).map_err(|error| error.to_string())?;
    let names = Tracepoint::names(host, &tracefs, &spec.head)?;
    if names.is_empty() {
        return Err("no tracepoint matches; 'ferf list tracepoint' names them".into());
    }
    let named =
        |head: String| EventSpec { text: spec.text.replacen(&spec.head, &head, 1), head, ..spec.clone() };
    Ok(names.into_iter().map(named).collect())
}

impl Plan {
    /// The formats of its tracepoints as a recording stores them, if it has any.
    pub fn tracing_data(&self, host: &dyn Host) -> Result<Option<Vec<u8>>, Error> {
        let Some(first) = self.events().find(|event| event.attr.kind == EventType::TRACEPOINT) else {
            return Ok(None);
        };
        let tracefs = Tracefs::find(host).map_err(|error| Error::new(&first.name, error.to_string()))?;
        let read = |name: &str| {
            let path = tracefs.path(name);
            host.read(&path).map_err(|error| Error::new(&first.name, format!("cannot read {path}: {error}")))
        };
        let tracepoints = self.events().filter_map(|event| event.tracepoint.as_deref());
        let distinct: BTreeMap<_, _> = tracepoints.map(|it| (it.id, (&*it.system, &*it.format))).collect();
        let files = TracingFiles {
            page_size: host.page_size() as u32,
            header_page: &read("events/header_page")?,
            header_event: &read("events/header_event")?,
            formats: &distinct.into_values().collect::<Vec<_>>(),
            // Lockdown hides it. The strings that it would name then print as addresses.
            printk_formats: &read("printk_formats").unwrap_or_default(),
        };
        Ok(Some(files.encode()))
    }
}
