//! The probes that `-e` names, made for one run of a command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ferf_abi::printable;
use ferf_capture::{Target, parse_mapping};
use ferf_host::Host;
use ferf_probes::{Audience, EventForms, find_binary};

use crate::output;

/// The lists of events, with their probes made. `target` is `None` for the command.
pub fn forms(
    host: &dyn Host,
    lists: &[String],
    target: Option<Target>,
    command: &[OsString],
    is_quiet: bool,
) -> anyhow::Result<EventForms> {
    let mut audience = Audience { is_cpus: matches!(target, Some(Target::Cpus { .. })), files: Vec::new() };
    if lists.iter().any(|list| EventForms::may_be_in(list)) {
        audience.files = files(host, target.as_ref(), command);
    }
    let mut forms = EventForms::new(host, lists, &audience)?;
    if !is_quiet {
        output::warn(distinct(std::mem::take(&mut forms.notices)));
    }
    Ok(forms)
}

/// What the watched processes have mapped, or else the command's program.
pub fn files(host: &dyn Host, target: Option<&Target>, command: &[OsString]) -> Vec<PathBuf> {
    let Some(Target::Processes(ids) | Target::Threads(ids)) = target else {
        return command
            .first()
            .and_then(|program| find_binary(program.to_str()?, &[]).ok())
            .into_iter()
            .collect();
    };
    let mut files = Vec::new();
    for &id in ids {
        let maps = host.read(&format!("/proc/{id}/maps")).unwrap_or_default();
        let mappings = maps.split(|&byte| byte == b'\n').filter_map(|line| parse_mapping(id, line));
        files.extend(
            mappings.map(|it| PathBuf::from(OsStr::from_bytes(it.path))).filter(|path| path.is_absolute()),
        );
    }
    files.dedup();
    files
}

/// Each notice once, safe to print.
pub fn distinct(notices: Vec<String>) -> Vec<String> {
    let mut said = std::collections::HashSet::new();
    notices
        .iter()
        .filter(|notice| said.insert(*notice))
        .map(|notice| printable(notice.as_bytes()).into())
        .collect()
}
