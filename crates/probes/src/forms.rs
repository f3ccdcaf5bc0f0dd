//! `uprobe:BINARY:POINT` and `sdt_PROVIDER:NAME` in `-e`, rewritten as events that the kernel has.
//!
//! The `uprobe` PMU needs no entry in tracefs, but reads its path anew from each process that forks: with an
//! inherited event, the program's `fork` fails. So it serves whole CPUs, and tasks get a temporary tracepoint.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ferf_host::Host;
use ferf_host::machine::PMU_FOLDER;

use crate::names::identifier;
use crate::syntax::{number, unbracketed};
use crate::{
    Filter, Installed, Limits, Point, Probe, Registry, Request, Result, Subject, Temporary, error,
    find_binary,
};

/// Whom the events will watch.
#[derive(Clone, Debug, Default)]
pub struct Audience {
    /// Whether they are opened on CPUs, and not on tasks.
    pub is_cpus: bool,
    /// The command's program, or the files that the watched processes have mapped.
    pub files: Vec<PathBuf>,
}

/// Lists of events, and what keeps their probes alive. It must outlive the open events.
#[derive(Default)]
pub struct EventForms {
    /// The lists, in the syntax of plain events.
    pub texts: Vec<String>,
    /// What the user should know.
    pub notices: Vec<String>,
    /// What the attrs of the `uprobe` PMU point to.
    paths: Vec<CString>,
    _temporary: Option<Temporary>,
}

enum Piece {
    Text(String),
    /// A probe, by its number, and its event's name.
    Probe(usize, String),
}

impl EventForms {
    /// Whether a list may hold a probe.
    pub fn may_be_in(text: &str) -> bool {
        ["uprobe:", "uretprobe:", "sdt_"].iter().any(|word| text.contains(word))
    }

    /// Makes the probes that the lists name.
    pub fn new(host: &dyn Host, lists: &[String], audience: &Audience) -> Result<Self> {
        let (mut forms, mut probes, mut pieces) = (Self::default(), Vec::new(), Vec::new());
        for list in lists {
            let (mut own, mut rest) = (Vec::new(), list.as_str());
            while let Some(start) = next_form(rest) {
                let end = unbracketed(&rest[start..])
                    .find(|(_, it)| matches!(it, ',' | '}'))
                    .map_or(rest.len(), |(at, _)| start + at);
                let (form, before) = (rest[start..end].trim(), &list[..list.len() - rest.len() + start]);
                own.push(Piece::Text(rest[..start].into()));
                rest = &rest[end..];
                let probe = forms
                    .probe(host, form, audience)
                    .map_err(|cause| error!("event '{form}': {}", cause.0))?;
                let name = format!("name='{}'", form.replace('\'', ""));
                let is_alone = before.matches('{').count() == before.matches('}').count();
                own.push(match probe {
                    None => Piece::Text(form.into()),
                    Some(probe)
                        if audience.is_cpus
                            && is_alone
                            && let Some(terms) = forms.pmu_terms(host, &probe) =>
                    {
                        Piece::Text(format!("uprobe/{terms},{name}/"))
                    }
                    Some(probe) => {
                        probes.push(Probe { event: format!("probe{}", probes.len()), ..probe });
                        Piece::Probe(probes.len() - 1, name)
                    }
                });
            }
            own.push(Piece::Text(rest.into()));
            pieces.push(own);
        }
        if !probes.is_empty() {
            forms._temporary = Some(Registry::open(host)?.add_temporary(&mut probes)?);
        }
        let write = |piece: Piece| match piece {
            Piece::Text(text) => text,
            Piece::Probe(number, name) => {
                format!("{}:{}/{name}/", probes[number].group, probes[number].event)
            }
        };
        forms.texts = pieces.into_iter().map(|list| list.into_iter().map(write).collect()).collect();
        Ok(forms)
    }

    /// `None` for a marker that has been added for good.
    fn probe(&mut self, host: &dyn Host, form: &str, audience: &Audience) -> Result<Option<Probe>> {
        let (kind, rest) = form.split_once(':').unwrap_or((form, ""));
        let (files, text) = if kind.contains("sdt_") {
            let events = Filter::parse(rest.split([':', '/']).next().unwrap_or_default())?;
            let is_added = |it: &Installed| it.group == kind && events.passes(&[&it.event]);
            if !rest.contains('@') && Registry::open(host)?.installed()?.iter().any(is_added) {
                return Ok(None);
            }
            let named = Request::parse(form)?
                .marker_file()
                .map(|name| find_binary(name, &audience.files))
                .transpose()?;
            (named.map_or_else(|| audience.files.clone(), |file| vec![file]), form)
        } else {
            let (binary, point) =
                rest.split_once(':').ok_or_else(|| error!("write {kind}:BINARY:FUNCTION"))?;
            (vec![find_binary(binary, &audience.files)?], point)
        };
        let mut request = Request::parse(text)?;
        if kind == "uretprobe" {
            request.point = Point::parse(&format!("{}%return", request.point.text))?;
        }
        // One name makes one event of all the places.
        (request.group, request.event) = (Some("ferf".into()), Some(identifier(text, 32)));
        let mut found = Err(error!("name the file that has the marker, as in {form}@BINARY"));
        for file in &files {
            let probes = Subject::file(file, Limits::default())
                .and_then(|subject| subject.probes(&request, &mut self.notices));
            if probes.is_ok() || !kind.contains("sdt_") || rest.contains('@') {
                found = probes;
                break;
            }
        }
        Ok(found?.pop())
    }

    /// The terms that open a probe through the PMU, if it has one place and no fields.
    fn pmu_terms(&mut self, host: &dyn Host, probe: &Probe) -> Option<String> {
        let [(place, fields)] = &probe.places[..] else { return None };
        let offset = number(place).filter(|_| fields.is_empty())?;
        host.text(&format!("{PMU_FOLDER}/uprobe/format/retprobe"))?;
        self.paths.push(CString::new(probe.file.as_ref()?.as_os_str().as_bytes()).ok()?);
        let path = self.paths.last()?.as_ptr().expose_provenance();
        Some(format!("retprobe={},config1={path},config2={offset}", u8::from(probe.is_return)))
    }
}

/// Where the first event that is a probe starts.
fn next_form(list: &str) -> Option<usize> {
    let starts = [0].into_iter().chain(list.match_indices([',', '{']).map(|(at, _)| at + 1));
    let is_form = |text: &str| {
        let kind = text.trim_start().split_once(':').map_or("", |(kind, _)| kind);
        ["uprobe", "uretprobe"].contains(&kind)
            || kind.trim_start_matches('%').starts_with("sdt_") && !kind.contains([',', '/'])
    };
    starts
        .filter(|&start| list[..start].matches('\'').count().is_multiple_of(2))
        .find(|&start| is_form(&list[start..]))
}
