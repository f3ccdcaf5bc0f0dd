//! Records for what was there before the events were: the kernel, its modules and running tasks.

use std::collections::BTreeMap;
use std::io::BufRead;

use ferf_abi::sideband::{Comm, FileIdentity, Mmap, Task};
use ferf_abi::{Attr, ByteOrder, CpuMode, SampleId, Sideband};
use ferf_host::{Host, machine};

use crate::target::threads_of;
use crate::{BuildIds, Mapped, Target};

/// `_text` follows only the per-CPU symbols. Reading all of kallsyms would take a tenth of a second.
const KALLSYMS_HEAD: usize = 4096;
/// More than any kernel's text, for when `/proc/iomem` does not tell its size.
const KERNEL_TEXT_BOUND: u64 = 64 << 20;
const PROT_READ_EXEC: u32 = 5;
const MAP_SHARED: u32 = 1;
const MAP_PRIVATE: u32 = 2;

/// Writes records with no time and no id, which readers give to the first event.
pub(crate) struct Snapshot<'a> {
    pub host: &'a dyn Host,
    pub first_attr: &'a Attr,
    pub has_data_mappings: bool,
    pub build_ids: Option<BuildIds>,
    pub out: Vec<u8>,
}

impl Snapshot<'_> {
    fn write(&mut self, body: Sideband<'_>) {
        // Only a path far beyond PATH_MAX does not fit, and no reader could open that.
        let _ = body.write(&SampleId::default(), self.first_attr, ByteOrder::NATIVE, &mut self.out);
    }

    /// Maps the kernel and its modules. False if their addresses are hidden.
    pub fn kernel(&mut self) -> bool {
        let Some((symbol, start)) = kernel_start(self.host) else { return false };
        let modules = modules(self.host);
        let room = |start: u64| {
            modules.range(start.saturating_add(1)..).next().map_or(u64::MAX, |(next, _)| *next) - start
        };
        let len = kernel_text_size(self.host).unwrap_or(KERNEL_TEXT_BOUND).min(room(start));
        self.kernel_map(&format!("[kernel.kallsyms]{symbol}"), Mapped::Kernel, (start, len, start));
        for (&start, (name, size)) in &modules {
            // A module's size counts its data, which newer kernels put elsewhere.
            self.kernel_map(&format!("[{name}]"), Mapped::Module(name), (start, room(start).min(*size), 0));
        }
        true
    }

    fn kernel_map(&mut self, path: &str, mapped: Mapped<'_>, (start, len, pgoff): (u64, u64, u64)) {
        let id = self.build_ids.and_then(|read| read(mapped));
        let identity = id.as_deref().map_or(FileIdentity::None, FileIdentity::BuildId);
        let (mode, prot, path) = (CpuMode::Kernel, PROT_READ_EXEC, path.as_bytes());
        let mmap =
            Mmap { mode, pid: -1, tid: 0, start, len, pgoff, identity, prot, flags: 0, is_code: true, path };
        self.write(Sideband::Mmap(mmap));
    }

    /// Names the target's tasks and lists their mappings.
    pub fn tasks(&mut self, target: &Target) {
        let ids = match target {
            Target::Command(pid) => {
                return self.write(Sideband::Comm(Comm {
                    pid: *pid,
                    tid: *pid,
                    name: b"ferf-exec",
                    is_exec: false,
                }));
            }
            Target::Processes(ids) | Target::Threads(ids) => ids.clone(),
            Target::Cpus { .. } => machine::ids_in(self.host, "/proc"),
        };
        let family = |id: &i32| {
            let status = self.host.text(&format!("/proc/{id}/status"))?;
            let number = |key| machine::field(&status, key)?.parse::<i32>().ok();
            number("Tgid").zip(number("PPid"))
        };
        let parents: BTreeMap<_, _> = ids.iter().filter_map(family).collect();
        for (pid, parent) in parents {
            let mut threads = threads_of(self.host, pid);
            threads
                .retain(|tid| *tid != pid && !matches!(target, Target::Threads(tids) if !tids.contains(tid)));
            self.thread(pid, pid, parent);
            // A leader that has exited has no mappings, though its threads do.
            let maps = |tid| {
                self.host.read(&format!("/proc/{pid}/task/{tid}/maps")).ok().filter(|maps| !maps.is_empty())
            };
            let maps = [&pid].into_iter().chain(&threads).find_map(maps).unwrap_or_default();
            let mut mappings: Vec<_> =
                maps.split(|&byte| byte == b'\n').filter_map(|line| parse_mapping(pid, line)).collect();
            crate::huge_text::restore(&mut mappings);
            for mmap in mappings {
                if mmap.is_code || self.has_data_mappings {
                    self.write(Sideband::Mmap(mmap));
                }
            }
            threads.into_iter().for_each(|tid| self.thread(pid, tid, pid));
        }
    }

    fn thread(&mut self, pid: i32, tid: i32, parent: i32) {
        let Ok(name) = self.host.read(&format!("/proc/{pid}/task/{tid}/comm")) else { return };
        self.write(Sideband::Fork(Task { pid, ppid: parent, tid, ptid: parent, time: 0, is_exec: true }));
        let name = name.strip_suffix(b"\n").unwrap_or(&name);
        self.write(Sideband::Comm(Comm { pid, tid, name, is_exec: false }));
    }
}

/// A thread's process, and its name.
pub fn name_of(host: &dyn Host, tid: i32) -> Option<(i32, Vec<u8>)> {
    let mut name = host.read(&format!("/proc/{tid}/task/{tid}/comm")).ok()?;
    name.pop_if(|last| *last == b'\n');
    let status = host.text(&format!("/proc/{tid}/task/{tid}/status"))?;
    Some((machine::field(&status, "Tgid")?.parse().ok()?, name))
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok()
}

/// The symbol by which readers relocate the kernel, and its address.
fn kernel_start(host: &dyn Host) -> Option<(&'static str, u64)> {
    let lines = host.open_file("/proc/kallsyms").ok()?.lines().map_while(Result::ok).take(KALLSYMS_HEAD);
    let mut second_best = None;
    for line in lines {
        let address = || hex(line.split(' ').next()?).filter(|&address| address != 0);
        match line.rsplit(' ').next() {
            Some("_text") => return address().map(|address| ("_text", address)).or(second_best),
            Some("_stext") => second_best = address().map(|address| ("_stext", address)),
            _ => {}
        }
    }
    second_best
}

fn kernel_text_size(host: &dyn Host) -> Option<u64> {
    let iomem = host.text("/proc/iomem")?;
    let (first, last) =
        iomem.lines().find_map(|line| line.trim().strip_suffix(" : Kernel code"))?.split_once('-')?;
    hex(last)?.checked_sub(hex(first)?).filter(|&span| span > 0).map(|span| span + 1)
}

/// Each module's name and size, by its address.
fn modules(host: &dyn Host) -> BTreeMap<u64, (String, u64)> {
    let module = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [name, size, _, _, _, address, ..] => {
            Some((hex(address).filter(|&address| address != 0)?, (name.into(), size.parse().ok()?)))
        }
        _ => None,
    };
    host.text("/proc/modules").unwrap_or_default().lines().filter_map(module).collect()
}

/// Reads a line of `maps`: `start-end rwxp offset major:minor inode path`.
pub fn parse_mapping(pid: i32, line: &[u8]) -> Option<Mmap<'_>> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (range, access, offset, device, inode) = (text()?, text()?, text()?, text()?, text()?);
    let ((start, end), (major, minor)) = (range.split_once('-')?, device.split_once(':')?);
    let (major, minor, inode) = (hex(major)? as u32, hex(minor)? as u32, inode.parse().ok()?);
    let path = fields.next().map(<[u8]>::trim_ascii_start).filter(|path| !path.is_empty());
    Some(Mmap {
        mode: CpuMode::User,
        pid,
        tid: pid,
        start: hex(start)?,
        len: hex(end)?.checked_sub(hex(start)?)?,
        pgoff: hex(offset)?,
        identity: FileIdentity::Inode { major, minor, inode, generation: 0 },
        prot: access.bytes().zip([1, 2, 4]).filter(|(letter, _)| *letter != b'-').map(|(_, bit)| bit).sum(),
        flags: if access.ends_with('s') { MAP_SHARED } else { MAP_PRIVATE },
        is_code: access.contains('x'),
        // The kernel's own records call all anonymous memory this, and JIT symbols depend on it.
        path: path.filter(|path| !path.starts_with(b"[anon:")).unwrap_or(b"//anon"),
    })
}
