//! What the running system says about itself: its name, its kernel and its vDSO.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use object::Endianness;

use crate::elf::build_id_in_notes;
use crate::kallsyms::Kallsyms;
use crate::{SearchOptions, search};

/// The build id of the running kernel.
pub fn kernel_build_id() -> Option<Vec<u8>> {
    native_build_id("/sys/kernel/notes")
}

/// The build id of a loaded module, named as in `/proc/modules`.
pub fn module_build_id(name: &str) -> Option<Vec<u8>> {
    native_build_id(&format!("/sys/module/{name}/notes/.note.gnu.build-id"))
}

fn native_build_id(notes: &str) -> Option<Vec<u8>> {
    build_id_in_notes(&fs::read(notes).ok()?, Endianness::default(), 4).map(<[u8]>::to_vec)
}

/// The vDSO that the kernel gave this process.
pub(crate) fn vdso() -> Option<Vec<u8>> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find(|line| line.split_ascii_whitespace().nth(5) == Some("[vdso]"))?;
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
    let mut bytes = vec![0; usize::try_from(end - start).ok()?];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, start).ok()?;
    Some(bytes)
}

/// The effective user of this process.
pub(crate) fn user() -> Option<u32> {
    fs::metadata("/proc/self").ok().map(|process| process.uid())
}

pub(crate) fn setting(name: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim_end().into())
}

fn setting_is(name: &str, recorded: &str) -> bool {
    setting(name).is_some_and(|value| value == recorded)
}

/// Whether a recorded kernel is the running one: by its build id, or else by where its code lay.
/// `None` if that cannot be told.
pub fn is_running_kernel(build_id: Option<&[u8]>, code: Range<u64>) -> Option<bool> {
    if let Some((recorded, running)) = build_id.zip(kernel_build_id()) {
        return Some(search::is_same_build(recorded, &running));
    }
    (code.start != 0).then_some(())?;
    let list = Kallsyms::new(File::open("/proc/kallsyms").ok()?, true).ok()?;
    let is_at = |names: [&str; 2], address| names.iter().any(|name| list.address_of(name) == Some(address));
    Some(is_at(["_text", "_stext"], code.start) && is_at(["_etext", "_edata"], code.end))
}

/// Whether the recording may have been made on this machine: it names no other.
pub(crate) fn is_recorded_host(options: &SearchOptions) -> bool {
    options.recorded_hostname.as_ref().is_none_or(|name| setting_is("hostname", name))
}

/// Whether the recorded kernel is running: by build id if there is one, or else by release.
pub(crate) fn runs_kernel(build_id: Option<&[u8]>, options: &SearchOptions) -> bool {
    match build_id.and_then(|recorded| Some((recorded, kernel_build_id()?))) {
        Some((recorded, running)) => search::is_same_build(recorded, &running),
        None => options
            .recorded_release
            .as_ref()
            .map_or(build_id.is_none() && !options.is_anonymous, |release| setting_is("osrelease", release)),
    }
}
