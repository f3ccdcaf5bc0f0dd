//! The system calls of the running kernel.
#![allow(unsafe_code, reason = "perf_event_open, its ioctls and its ring have no safe wrapper")]

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Once, OnceLock};
use std::time::Duration;
use std::{env, ptr};

use ferf_abi::auxtrace::TscConversion;
use ferf_abi::{Attr, ByteOrder};
use rustix::event::{PollFd, PollFlags};
use rustix::ioctl::opcode;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{AuxMemory, Control, Descriptor, Errno, Host, LoadedBpf, RingMemory, Stop, Subject};

const OTHER_MOUNTS: [&str; 3] = ["fs/", "kernel/tracing", "kernel/debug"];
const FLAG_PID_CGROUP: libc::c_ulong = 4;
const FLAG_FD_CLOEXEC: libc::c_ulong = 8;
/// Offsets of `data_head` and `data_tail` in a ring's first page.
const HEAD: usize = 1024;
const TAIL: usize = 1032;
/// Those of the same for the AUX ring, and of its place and size.
const AUX_HEAD: usize = 1056;
const AUX_TAIL: usize = 1064;
const AUX_OFFSET: usize = 1072;
const AUX_SIZE: usize = 1080;
/// Those of the words with `lock`, `capabilities`, `time_shift` and `time_mult`, and `time_zero`.
const CLOCK_WORDS: [usize; 4] = [8, 40, 48, 64];
const CAP_USER_TIME_ZERO: u64 = 1 << 4;

/// The running kernel.
pub struct Linux {
    sysfs: Option<PathBuf>,
    /// A mount that is attached nowhere.
    tracefs: OnceLock<Result<OwnedFd, Errno>>,
    holder: Once,
}

impl Linux {
    /// Reads `/sys` from `SYSFS_PATH` if that is set, as perf does.
    pub fn from_environment() -> Self {
        let sysfs = env::var_os("SYSFS_PATH").filter(|path| !path.is_empty()).map(PathBuf::from);
        Self { sysfs, tracefs: OnceLock::new(), holder: Once::new() }
    }

    /// Control groups and tracefs are file systems of their own, which `SYSFS_PATH` does not move.
    fn locate(&self, path: &str) -> PathBuf {
        match (&self.sysfs, path.strip_prefix("/sys/")) {
            (Some(sysfs), Some(rest)) if !OTHER_MOUNTS.iter().any(|own| rest.starts_with(own)) => {
                sysfs.join(rest)
            }
            _ => path.into(),
        }
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}

pub(crate) fn checked(result: libc::c_long) -> Result<libc::c_long, Errno> {
    if result < 0 { Err(errno(io::Error::last_os_error())) } else { Ok(result) }
}

fn borrow<'a>(event: Descriptor) -> BorrowedFd<'a> {
    // SAFETY: only `open_event` makes descriptors, and their `Handle` closes them when it is dropped.
    unsafe { BorrowedFd::borrow_raw(event.0) }
}

impl Host for Linux {
    fn open_file(&self, path: &str) -> io::Result<Box<dyn BufRead>> {
        Ok(Box::new(BufReader::new(File::open(self.locate(path))?)))
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(self.locate(path))?.map_while(Result::ok);
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort_unstable();
        Ok(names)
    }

    fn mount_tracefs(&self) -> Result<String, Errno> {
        let mounted = self.tracefs.get_or_init(|| {
            let context = mount::fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            mount::fsconfig_create(&context)?;
            mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
        });
        mounted.as_ref().map(|root| format!("/proc/self/fd/{}", root.as_raw_fd())).map_err(|&errno| errno)
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }

    fn raise_descriptor_limit(&self) -> bool {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let raise_to = |limit| setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).is_ok();
        if current != maximum {
            return raise_to(maximum);
        }
        // Only a privileged process gets past its hard limit.
        let ceiling = self.text("/proc/sys/fs/nr_open").and_then(|text| text.parse().ok());
        ceiling > maximum && raise_to(ceiling)
    }

    fn read_memory(&self, tid: i32, address: u64, out: &mut [u8]) -> Result<usize, Errno> {
        let address = usize::try_from(address).map_err(|_| Errno::FAULT)?;
        let local = libc::iovec { iov_base: out.as_mut_ptr().cast(), iov_len: out.len() };
        let remote = libc::iovec { iov_base: ptr::without_provenance_mut(address), iov_len: out.len() };
        // SAFETY: the kernel writes only to `out`, and checks the other address itself.
        let len = unsafe { libc::process_vm_readv(tid, &local, 1, &remote, 1, 0) };
        checked(len as libc::c_long).map(|len| len as usize)
    }

    fn next_bpf_program(&self, after: u32) -> Result<u32, Errno> {
        crate::bpf::next_program(after)
    }

    fn bpf_program(&self, id: u32, wants_types: &dyn Fn(u32) -> bool) -> Result<LoadedBpf, Errno> {
        crate::bpf::program(id, wants_types)
    }

    fn raise_lock_limit(&self) -> bool {
        let Rlimit { current, maximum } = getrlimit(Resource::Memlock);
        current != maximum && setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum }).is_ok()
    }

    fn open_event(
        &self,
        attr: &Attr,
        subject: &Subject,
        cpu: Option<u32>,
        leader: Option<Descriptor>,
    ) -> Result<Descriptor, Errno> {
        let mut bytes = attr.encode(attr.smallest_size(), ByteOrder::NATIVE);
        let folder;
        let (pid, flags) = match subject {
            Subject::Thread(tid) => (*tid, FLAG_FD_CLOEXEC),
            Subject::Everything => (-1, FLAG_FD_CLOEXEC),
            Subject::Cgroup(path) => {
                folder = File::open(path).map_err(errno)?;
                (folder.as_raw_fd(), FLAG_FD_CLOEXEC | FLAG_PID_CGROUP)
            }
        };
        let (cpu, leader) = (cpu.map_or(-1, |cpu| cpu as i32), leader.map_or(-1, |leader| leader.0));
        // SAFETY: the attr is as long as it says, and writable, since the kernel may correct its size.
        let fd =
            unsafe { libc::syscall(libc::SYS_perf_event_open, bytes.as_mut_ptr(), pid, cpu, leader, flags) };
        checked(fd).map(|fd| Descriptor(fd as i32))
    }

    fn event_id(&self, event: Descriptor) -> Result<u64, Errno> {
        let mut id = 0u64;
        // SAFETY: PERF_EVENT_IOC_ID writes one u64.
        let result = unsafe { libc::ioctl(event.0, opcode::read::<*mut u64>(b'$', 7) as _, &raw mut id) };
        checked(result.into()).map(|_| id)
    }

    fn control(&self, event: Descriptor, request: Control) -> Result<(), Errno> {
        let (number, argument) = match request {
            Control::Enable => (0, 0),
            Control::Disable => (1, 0),
            Control::OutputTo(other) => (5, libc::c_long::from(other.0)),
        };
        // SAFETY: these requests take an integer and touch no memory.
        let result = unsafe { libc::ioctl(event.0, opcode::none(b'$', number) as _, argument) };
        checked(result.into()).map(drop)
    }

    fn read_event(&self, event: Descriptor, out: &mut [u8]) -> Result<usize, Errno> {
        rustix::io::read(borrow(event), out)
    }

    fn map_ring(&self, event: Descriptor, pages: usize) -> Result<Box<dyn RingMemory>, Errno> {
        Ok(Box::new(MappedRing::new(event, pages, self.page_size())?))
    }

    fn map_aux(
        &self,
        event: Descriptor,
        data_pages: usize,
        pages: usize,
        is_overwritten: bool,
    ) -> Result<Box<dyn AuxMemory>, Errno> {
        // A second mapping of the data ring locks no more memory, and keeps the control page for this one.
        let control = MappedRing::new(event, data_pages, self.page_size())?;
        let (offset, len) =
            (control.mapping.len as u64, pages.checked_mul(control.page).ok_or(Errno::NOMEM)?);
        control.position(AUX_OFFSET).store(offset, Ordering::Relaxed);
        control.position(AUX_SIZE).store(len as u64, Ordering::Relaxed);
        // The kernel overwrites a ring that its reader cannot write to.
        let access = if is_overwritten { ProtFlags::READ } else { ProtFlags::READ | ProtFlags::WRITE };
        Ok(Box::new(MappedAux { mapping: Mapping::new(event, offset, len, access)?, control }))
    }

    fn set_filter(&self, event: Descriptor, filter: &str) -> Result<(), Errno> {
        let text = CString::new(filter).map_err(|_| Errno::INVAL)?;
        // SAFETY: PERF_EVENT_IOC_SET_FILTER reads one string.
        let result = unsafe { libc::ioctl(event.0, opcode::write::<*const u8>(b'$', 6) as _, text.as_ptr()) };
        checked(result.into()).map(drop)
    }

    fn wait(&self, events: &[Descriptor], stop: &Stop, timeout: Duration) -> Vec<bool> {
        let watched = events.iter().map(|&event| borrow(event)).chain([stop.as_fd()]);
        let mut polls: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // An interruption is an early wake-up like any other.
        let _ = rustix::event::poll(&mut polls, timeout.try_into().ok().as_ref());
        let has_ended = |poll: &PollFd<'_>| poll.revents().intersects(PollFlags::HUP | PollFlags::ERR);
        polls[..events.len()].iter().map(has_ended).collect()
    }

    fn keep_past_exit(&self, events: &[Descriptor]) {
        // The pipe is closed by the exit. Without a holder, closing is only slower.
        self.holder.call_once(|| std::mem::forget(crate::lingering::fork_holder(events).ok()));
    }

    fn close(&self, event: Descriptor) {
        // SAFETY: the `Handle` that owns the descriptor calls this once.
        unsafe { rustix::io::close(event.0) }
    }
}

/// Memory that is shared with an event.
struct Mapping {
    base: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(event: Descriptor, offset: u64, len: usize, access: ProtFlags) -> Result<Self, Errno> {
        // SAFETY: the kernel chooses a fresh address.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, borrow(event), offset)? };
        Ok(Self { base: base.cast(), len })
    }

    fn copy(&self, offset: usize, out: &mut [u8]) {
        assert!(offset <= self.len && out.len() <= self.len - offset);
        // SAFETY: the range is in the mapping, and the kernel leaves it alone until it is released.
        unsafe { ptr::copy_nonoverlapping(self.base.add(offset), out.as_mut_ptr(), out.len()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
    }
}

/// A control page, and then the records.
struct MappedRing {
    mapping: Mapping,
    page: usize,
}

impl MappedRing {
    fn new(event: Descriptor, pages: usize, page: usize) -> Result<Self, Errno> {
        let len = (pages + 1).checked_mul(page).ok_or(Errno::NOMEM)?;
        Ok(Self { mapping: Mapping::new(event, 0, len, ProtFlags::READ | ProtFlags::WRITE)?, page })
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: every offset is of an aligned word in the control page, which is mapped as long as `self`.
        unsafe { AtomicU64::from_ptr(self.mapping.base.add(offset).cast()) }
    }
}

impl RingMemory for MappedRing {
    fn size(&self) -> usize {
        self.mapping.len - self.page
    }

    fn head(&self) -> u64 {
        self.position(HEAD).load(Ordering::Acquire)
    }

    fn copy(&self, offset: usize, out: &mut [u8]) {
        self.mapping.copy(self.page + offset, out);
    }

    fn release(&mut self, tail: u64) {
        self.position(TAIL).store(tail, Ordering::Release);
    }
}

struct MappedAux {
    mapping: Mapping,
    control: MappedRing,
}

impl RingMemory for MappedAux {
    fn size(&self) -> usize {
        self.mapping.len
    }

    fn head(&self) -> u64 {
        self.control.position(AUX_HEAD).load(Ordering::Acquire)
    }

    fn copy(&self, offset: usize, out: &mut [u8]) {
        self.mapping.copy(offset, out);
    }

    fn release(&mut self, tail: u64) {
        self.control.position(AUX_TAIL).store(tail, Ordering::Release);
    }
}

impl AuxMemory for MappedAux {
    /// The fields are read as x86 packs them, since only it has a tracer that we know.
    fn conversion(&self) -> Option<TscConversion> {
        let read = || CLOCK_WORDS.map(|offset| self.control.position(offset).load(Ordering::Acquire));
        // The lock is odd while the kernel writes, and differs after.
        let mut settled = (0..1000).map(|_| (read(), read())).filter(|(a, b)| a == b && a[0] & 1 == 0);
        let ([_, capabilities, scale, zero], _) = settled.next()?;
        let conversion = TscConversion { shift: (scale >> 16) as u16, mult: (scale >> 32) as u32, zero };
        (capabilities & CAP_USER_TIME_ZERO != 0 && conversion.mult != 0).then_some(conversion)
    }

    fn counter(&self) -> u64 {
        cfg_select! {
            // SAFETY: every CPU with a tracer has the instruction.
            target_arch = "x86_64" => unsafe { std::arch::x86_64::_rdtsc() },
            // SAFETY: likewise.
            target_arch = "x86" => unsafe { std::arch::x86::_rdtsc() },
            _ => 0,
        }
    }
}

/// The time and the resolution of the clock with this `CLOCK_*` number, in nanoseconds.
pub fn clock_now(clock: i32) -> Option<(u64, u64)> {
    let ask = |call: unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> libc::c_int| {
        // SAFETY: zeros are a valid timespec, and the call writes only to it.
        let (result, time) = unsafe {
            let mut time: libc::timespec = std::mem::zeroed();
            (call(clock, &mut time), time)
        };
        (result == 0).then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    };
    ask(libc::clock_gettime).zip(ask(libc::clock_getres))
}

/// The processor's time-stamp counter, where runtimes may stamp their dumps by one.
pub fn ticks_now() -> Option<u64> {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    None
}
