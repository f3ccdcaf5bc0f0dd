//! Opens and maps files: the crate's only system calls beyond the standard library's.
//!
//! Touching a page past the end of a file that has been shortened raises SIGBUS. The handler here
//! puts zeroes in place of the lost pages and marks the mapping, so a rebuild cannot kill a report.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{io, mem, ptr};

use memmap2::{Mmap, UncheckedAdvice};

/// Opens a regular file. A recording may name a FIFO or a device, and merely opening one can block or act.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let regular = |kind: fs::Metadata| if kind.is_file() { Ok(()) } else { Err(io::ErrorKind::InvalidInput) };
    regular(fs::metadata(path)?)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    regular(file.metadata()?)?;
    Ok(file)
}

/// The number that tells a reused inode from its predecessor, on file systems that keep one.
pub(crate) fn inode_generation(file: &File) -> Option<u32> {
    // The request is declared with a long, but file systems write an int.
    let mut generation = [0u32; 2];
    // SAFETY: the descriptor is open and the buffer holds a long.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, generation.as_mut_ptr()) };
    (status == 0).then_some(generation[0])
}

/// A whole file, mapped for reading.
pub(crate) struct Mapping {
    map: Mmap,
    watch: &'static Watch,
}

impl Mapping {
    pub(crate) fn new(file: &File) -> io::Result<Self> {
        GUARD.get_or_init(Guard::install);
        // SAFETY: another process can change the bytes, which are only ever parsed with bounds checks,
        // or take them away, which `on_bus_error` survives.
        let map = unsafe { Mmap::map(file)? };
        let watch = Watch::claim(map.as_ptr() as usize, map.len());
        Ok(Self { map, watch })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Takes pages out of this process's memory, until they are next read.
    pub(crate) fn release_pages(&self, range: Range<usize>) {
        // SAFETY: the mapping is shared and never written, so the same bytes come back from the file.
        let _ =
            unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
    }

    /// Whether some of what has been read was zeroes in place of the file's contents.
    pub(crate) fn is_damaged(&self) -> bool {
        self.watch.damaged.load(SeqCst)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.watch.end.store(0, SeqCst);
        self.watch.start.store(0, SeqCst);
    }
}

/// One mapping's addresses, in a list that a signal handler can walk: nodes are reused but never freed.
struct Watch {
    /// Zero while the node is free.
    start: AtomicUsize,
    end: AtomicUsize,
    damaged: AtomicBool,
    next: OnceLock<Box<Watch>>,
}

static WATCHES: Watch = Watch::free();

impl Watch {
    const fn free() -> Self {
        let (start, end) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Self { start, end, damaged: AtomicBool::new(false), next: OnceLock::new() }
    }

    fn claim(start: usize, len: usize) -> &'static Self {
        let mut watch = &WATCHES;
        while watch.start.load(SeqCst) != 0 || watch.start.compare_exchange(0, start, SeqCst, SeqCst).is_err()
        {
            watch = watch.next.get_or_init(|| Box::new(Self::free()));
        }
        watch.damaged.store(false, SeqCst);
        watch.end.store(start + len, SeqCst);
        watch
    }

    fn covering(address: usize) -> Option<&'static Self> {
        std::iter::successors(Some(&WATCHES), |watch| watch.next.get().map(Box::as_ref))
            .find(|watch| (watch.start.load(SeqCst)..watch.end.load(SeqCst)).contains(&address))
    }
}

struct Guard {
    page_size: usize,
    previous: libc::sigaction,
}

static GUARD: OnceLock<Guard> = OnceLock::new();

impl Guard {
    fn install() -> Self {
        // SAFETY: zeroes are a valid `sigaction`, both pointers are live, and the handler has the
        // signature that SA_SIGINFO asks for.
        unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            Self { page_size: libc::sysconf(libc::_SC_PAGESIZE) as usize, previous }
        }
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    let Some(guard) = GUARD.get() else { return };
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() } as usize;
    if let Some(watch) = Watch::covering(address) {
        watch.damaged.store(true, SeqCst);
        let page = address & !(guard.page_size - 1);
        let len = watch.end.load(SeqCst) - page;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the range is the tail of a live `Mapping`, which the faulting thread has borrowed.
        if unsafe { libc::mmap(page as *mut c_void, len, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED
        {
            return;
        }
    }
    // The fault is not ours. It recurs on return, and then meets the handler that was there before.
    // SAFETY: `previous` is what the kernel reported.
    unsafe { libc::sigaction(signal, &guard.previous, ptr::null_mut()) };
}
