//! The files that the traced processes have open when tracing starts.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStringExt;

use ferf_capture::Target;
use ferf_host::{Host, machine};
use ferf_syscalls::Descriptors;

/// Process, descriptor, path and flags.
pub type OpenFiles = BTreeSet<(i32, i32, Vec<u8>, u64)>;

/// A whole machine's would take too long to read.
pub fn read(host: &dyn Host, target: &Target) -> OpenFiles {
    let pids = match target {
        Target::Command(pid) => std::slice::from_ref(pid),
        Target::Processes(pids) => pids,
        Target::Threads(_) | Target::Cpus { .. } => &[],
    };
    let file = |pid: i32, descriptor: i32| {
        let path = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?;
        let details = host.text(&format!("/proc/{pid}/fdinfo/{descriptor}"))?;
        let flags = u64::from_str_radix(machine::field(&details, "flags")?, 8).ok()?;
        Some((pid, descriptor, path.into_os_string().into_vec(), flags))
    };
    let files = |&pid: &i32| {
        machine::ids_in(host, &format!("/proc/{pid}/fd"))
            .into_iter()
            .filter_map(move |number| file(pid, number))
    };
    pids.iter().flat_map(files).collect()
}

/// Those that were the same before and after the events were started, by process.
pub fn unchanged(before: &OpenFiles, after: &OpenFiles) -> Vec<(i32, Descriptors)> {
    let files: Vec<_> = before.intersection(after).collect();
    let process = |files: &[&(i32, i32, Vec<u8>, u64)]| {
        let mut descriptors = Descriptors::default();
        files.iter().for_each(|(_, number, path, flags)| descriptors.insert(*number, path, *flags));
        (files[0].0, descriptors)
    };
    files.chunk_by(|a, b| a.0 == b.0).map(process).collect()
}
